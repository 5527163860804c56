"""Finds and destroys what could reveal the values of some decisions. Limits, `history` and idempotency keys stay."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from spanseal.errors import BadInput, LedgerUnavailable
from spanseal.evidence.events import parse_body
from spanseal.ledger.database import LOCK_TIMEOUT_SECONDS
from spanseal.ledger.records import Entry, Filter, Records
from spanseal.ledger.sqlite import Sqlite
from spanseal.ledger.state import approvals, requests
from spanseal.ledger.state.nesting import Nesting, reached
from spanseal.ledger.transaction import Transaction

_WITH_VALUES = ("run", "tool")  # No other kind commits to anything.
# Each ends in a test of `decision_id`. The mark of a fact that is unknown holds no value, and must go on refusing.
_DESTROYING = {
    "seeds": "UPDATE decisions SET seed = NULL WHERE seed IS NOT NULL AND",
    "facts": "DELETE FROM facts WHERE entry NOT IN ('', decision_id) AND",
    "held": "UPDATE approvals SET arguments = NULL, circumstances = NULL "
    "WHERE (arguments IS NOT NULL OR circumstances IS NOT NULL) AND",
    "retained": "DELETE FROM retained WHERE",
}
HOLDINGS = tuple(_DESTROYING)


def of_subject(records: Records, subject: str, workspace_id: str | None) -> list[Entry]:
    """Their own, those that a host made for nobody and then used for them, and the runs round these."""
    found = {entry.decision_id: entry for entry in records.entries(Filter(subject=subject))}
    query = """SELECT events.seq, body FROM decisions JOIN events ON events.decision = decisions.seq
        WHERE subject IS NULL AND kind = 'tool' AND body LIKE ?"""
    for seq, text in records.database.stream(query, '%"subject":"%'):
        if (body := parse_body(seq, text.encode())).payload.get("subject") == subject:
            found[body.decision_id] = records.entry(body.decision_id)
    runs = map(records.find, {each.parent_decision_id or each.decision_id for each in found.values()} - found.keys())
    found |= {run.decision_id: run for run in runs if run}
    return [each for each in found.values() if each.kind in _WITH_VALUES and workspace_id in (None, each.workspace_id)]


def of_decisions(records: Records, decision_ids: Iterable[str]) -> list[Entry]:
    """These, all that happened inside them, and the runs round them, whose replies and prompts repeat their values."""
    named = [records.entry(decision_id) for decision_id in decision_ids]
    for entry in named:
        if entry.kind not in _WITH_VALUES:
            raise BadInput(f"{entry.decision_id} is of the kind {entry.kind}, which holds no value. Leave it out.")
    found = reached(named, (nesting := Nesting(records)).inside)
    return list((found | {run.seq: run for entry in found.values() for run in nesting.runs_round(entry)}).values())


def destroy(tx: Transaction, decision_ids: Sequence[str]) -> tuple[set[str], Counter[str]]:
    """Those that still had anything, and how much there was of each of `HOLDINGS`."""
    changed, counts = set[str](), Counter[str]()
    listed, prefix = ", ".join("?" * len(decision_ids)), approvals.DEFERRED
    query = f"UPDATE approvals SET request = NULL WHERE substr(request, 1, ?) = ? AND decision_id IN ({listed})"  # noqa: S608
    tx.database.run(query, len(prefix), prefix, *decision_ids)  # It could confirm a guess at the arguments.
    for holding, statement in _DESTROYING.items():
        query = f"{statement} decision_id IN ({listed}) RETURNING decision_id"
        rows = tx.database.run(query, *decision_ids)
        changed.update(decision_id for (decision_id,) in rows)
        counts[holding] = len(rows)
    requests.erase(tx, decision_ids)
    return changed, counts


def pending(tx: Transaction, decision_ids: Sequence[str]) -> list[str]:
    query = f"SELECT decision_id FROM decisions WHERE decision_id IN ({', '.join('?' * len(decision_ids))})"  # noqa: S608
    return [decision_id for (decision_id,) in tx.database.run(f"{query} AND status = 'pending'", *decision_ids)]


def holding_facts_of(tx: Transaction, decision_ids: Iterable[str]) -> list[str]:
    """The waiting calls that keep a copy of what these taught, for a `reviewer_when`."""
    query = "SELECT decision_id FROM approvals WHERE expires_at IS NOT NULL AND circumstances IS NOT NULL"
    teachers = set(decision_ids)
    return [
        waiting
        for (waiting,) in tx.database.run(query)
        if approvals.circumstances(tx, waiting).facts
        if teachers.intersection((tx.decision(waiting).ruling or {}).get("facts_from", ()))
    ]


def vacuum(path: Path) -> None:
    try:
        with closing(Sqlite(path, True, LOCK_TIMEOUT_SECONDS)) as database:
            database.vacuum()
    except LedgerUnavailable as error:
        raise LedgerUnavailable(
            f"The erasure is done and signed, but the ledger's files can still hold old copies. {error} "
            "Then repeat the command."
        ) from None
