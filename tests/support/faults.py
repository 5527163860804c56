"""What must hold after any fault."""

from contextlib import closing, contextmanager

from support.world import ALLOW_ALL


def assert_nothing_ran_unrecorded(world, outcomes):
    """Either the tool did not run, or its decision is there and the caller was told if the result is not."""
    world.bridge(ALLOW_ALL).close()
    world.assert_verifies()
    statuses = {entry.decision_id: entry.status for entry in world.decisions()}
    possible = {(None, "executed"), ("NotRecorded", "started"), ("NotRecorded", "executed")}
    for outcome in outcomes:
        if outcome["ran"]:
            assert (outcome["error"], statuses[outcome["ran"][0]]) in possible
        else:
            assert outcome["error"] == "LedgerUnavailable"
    ran = {decision_id for outcome in outcomes for decision_id in outcome["ran"]}
    return {status for decision_id, status in statuses.items() if decision_id not in ran}


@contextmanager
def locked(world):
    """Holds the ledger's write lock."""
    world.flush()
    with closing(world.location.database(writable=True)) as database, database.transaction("write"):
        yield
