"""Destroys what could reveal the values of some decisions, ends the calls that wait on them, and signs that."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from spanseal.approvals import reviews
from spanseal.evidence import refusals
from spanseal.evidence.canonical import Json
from spanseal.evidence.commitments import new_seed
from spanseal.evidence.events import Actor, new_id
from spanseal.evidence.payloads import notice
from spanseal.ledger.records import Entry, Records
from spanseal.ledger.state import approvals, erasure
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Writer

DECISIONS_PER_RECORD = 500  # Workers get their turn in between.


def find(records: Records, subject: str | None, workspace: str | None, ids: Sequence[str]) -> tuple[list[Entry], bool]:
    """The decisions in the log's order, and whether an archive may have taken others."""
    here = [decision_id for decision_id in ids if not records.archive_of(decision_id)]
    entries = erasure.of_subject(records, subject, workspace) if subject else erasure.of_decisions(records, here)
    archived = bool(records.newest_archive()) if subject else len(here) < len(ids)
    return sorted(entries, key=lambda entry: entry.seq), archived


def erase(
    writer: Writer,
    entries: Sequence[Entry],
    workspace_id: str,
    actor: Actor,
    asked: Json,
    advance: Callable[[int], None],
) -> tuple[list[str], Counter[str]]:
    """The ids of the signed records, and how much of each kind went."""
    signed, counts = list[str](), Counter[str]()
    for start in range(0, len(entries), DECISIONS_PER_RECORD):
        some = [entry.decision_id for entry in entries[start : start + DECISIONS_PER_RECORD]]
        (record, done), _ = writer.commit_blocking(partial(_erase, some, workspace_id, actor, asked))
        signed += filter(None, [record])
        counts += done
        advance(len(some))
    return signed, counts


def _erase(
    decision_ids: Sequence[str], workspace_id: str, actor: Actor, asked: Json, tx: Transaction
) -> tuple[str | None, Counter[str]]:
    """The id of the signed record, if there was anything to do."""
    waiting = [*erasure.holding_facts_of(tx, decision_ids), *erasure.pending(tx, decision_ids)]
    changed, counts = erasure.destroy(tx, decision_ids)
    for decision_id in dict.fromkeys(waiting):
        approvals.release(tx, decision_id)
        if tx.can_extend(decision_id):  # Without its seed, it cannot run in any case.
            reviews.end(tx, decision_id, refusals.ERASED)
            counts["ended"] += 1
    if not changed:
        return None, counts
    record, action = (
        new_id("dec"),
        asked | {"erased": sorted(changed)} | {name: counts[name] for name in erasure.HOLDINGS},
    )
    tx.create(record, workspace_id, notice("erasure", actor, action), new_seed())
    return record, counts + Counter(decisions=len(changed))
