"""Delivers a backlog to LoopGrid Core on demand, and says what is left."""

from contextlib import closing

from spanseal.errors import BadInput
from spanseal.evidence.canonical import Json
from spanseal.ledger.location import Location
from spanseal.ledger.records import Records
from spanseal.ledger.state import outbox
from spanseal.ledger.writer import Writer
from spanseal.loopgrid.api import Client, CoreUnavailable, Deadline
from spanseal.loopgrid.fetching import PATIENCE_SECONDS, chain_problem
from spanseal.loopgrid.sender import HOW_TO_SWITCH, Sender


def deliver(client: Client, location: Location, writer: Writer, switch: bool) -> Json:
    problems = []
    with closing(Sender(client, location, writer, quiet=True)) as sender:
        if switch:
            sender.switch()
        with sender.reading() as records:
            known = outbox.core_of(records, sender.api.workspace_id)
        # Until a Core has taken an event, its address is all that tells it from another.
        if known and known.key_id is None and known.origin != sender.api.origin:
            raise BadInput(f"The workspace's Core is at {known.origin}, not {sender.api.origin}. {HOW_TO_SWITCH}")
        try:
            for decision_id, failure in sender.drain(lambda: Deadline.after(PATIENCE_SECONDS)):
                problems.append(f"{decision_id}: {failure}")
        except CoreUnavailable as error:
            problems.append(str(error))
        return {"delivered": sender.delivered, "problems": problems}


def cores_verdict(core_url: str, workspace: str) -> Json:
    try:
        problem = chain_problem(core_url, workspace)
    except CoreUnavailable as error:  # A key that can only ingest is enough to deliver.
        return {"warnings": [f"Core did not say whether its own chain verifies. {error}"]}
    return {"core_chain_valid": problem is None, "problems": [problem] if problem else []}


def what_is_left(records: Records, workspace: str) -> Json:
    backlogs = {backlog.workspace_id: backlog for backlog in outbox.backlog(records)}
    ours = backlogs.pop(workspace, None)
    oldest = records.event(ours.first_seq) if ours else None
    refused = [(each, records.event(each.seq)) for each in outbox.refused(records, workspace)]
    return {
        "due": ours.events if ours else 0,
        "due_decisions": ours.decisions if ours else 0,
        "due_since": oldest.body.occurred_at if oldest else None,
        "refused": [
            {"decision_id": each.decision_id, "event_type": event and event.body.event_type, "reason": each.refusal}
            for each, event in refused
        ],
        "due_in_other_workspaces": {name: backlog.events for name, backlog in backlogs.items()},
    }
