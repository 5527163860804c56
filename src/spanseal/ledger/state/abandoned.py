"""Ends the runs whose workers died, so that they can be archived."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta

from spanseal.errors import BadInput, Invalid
from spanseal.evidence.events import timestamp
from spanseal.evidence.payloads import ABANDONED, Trace, incident
from spanseal.ledger.transaction import Transaction

SILENCE = timedelta(days=7)
_REASON = f"Nothing was heard of the run for {SILENCE.days} days, so its worker has probably died."
_SILENT = """SELECT decision_id FROM decisions WHERE status = 'open' AND created_at <= ? AND NOT EXISTS (
    SELECT 1 FROM decisions child WHERE parent_decision_id = decisions.decision_id AND created_at > ?
)"""


def sweep(tx: Transaction, passed: str, most: int) -> int:
    """A run that turns out to be alive can still go on, and end as any other."""
    since, ended = timestamp(datetime.fromisoformat(passed) - SILENCE), 0
    for (decision_id,) in tx.database.run(_SILENT, since, since):
        with suppress(Invalid, BadInput):  # One altered run must not hold up the rest.
            if ended < most and tx.can_extend(decision_id) and tx.events(decision_id)[-1].body.occurred_at <= since:
                tx.append(decision_id, incident(Trace(), ABANDONED, _REASON))
                ended += 1
    return ended


def not_open(tx: Transaction, run_ids: Iterable[str]) -> set[str]:
    return set(run_ids).difference(
        run for (run,) in tx.database.run("SELECT decision_id FROM decisions WHERE status = 'open'")
    )
