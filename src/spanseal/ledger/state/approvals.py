"""Finds the calls that asked for an approval, and holds what their reviewers must see."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from spanseal.errors import Invalid
from spanseal.evidence import refusals
from spanseal.evidence.commitments import commitment
from spanseal.evidence.events import Body, parse_body, timestamp
from spanseal.evidence.lifecycle import Decision
from spanseal.ledger.database import Query
from spanseal.ledger.records import Records
from spanseal.ledger.transaction import Transaction

DEFERRED = "defer/"  # It begins the `request` of a call that is known by a digest of all that it is.
# A decision from this very transaction has no row in `decisions` yet, and is the newest.
_DEFERRED = """SELECT decision_id FROM approvals LEFT JOIN decisions USING (decision_id)
    WHERE request = ? AND NOT EXISTS (SELECT 1 FROM archived WHERE archived.decision_id = approvals.decision_id)
    ORDER BY seq DESC NULLS FIRST LIMIT 1"""


class Circumstances(Struct, frozen=True):
    """What a call was judged with, beside its arguments. The last two are held only for a `reviewer_when`."""

    claims: dict[str, Any] = {}
    history: tuple[str, ...] = ()
    facts: dict[str, Any] = {}


def hold(
    tx: Transaction, decision_id: str, request: str | None, arguments: bytes | None, circumstances: Circumstances
) -> None:
    """Lets a resumed call find its decision. Values are held only if it waits."""
    terms, salts = tx.decision(decision_id).terms, tx.salts(decision_id)
    held: tuple[object, ...] = (None, None, None)
    if terms and arguments:
        held = (
            terms.expires_at,
            tx.secret.encrypt(salts.owner("arguments"), arguments),
            tx.secret.encrypt(salts.owner("circumstances"), msgspec.msgpack.encode(circumstances)),
        )
    tx.database.run_later("INSERT INTO approvals VALUES (?, ?, ?, ?, ?)", [(decision_id, request, *held)])


def release(tx: Transaction, decision_id: str) -> None:
    query = "UPDATE approvals SET expires_at = NULL, arguments = NULL, circumstances = NULL WHERE decision_id = ?"
    tx.database.run_later(query, [(decision_id,)])


def find(tx: Transaction, workspace_id: str, decision_id: str | None, request: str | None) -> Decision | None:
    """The decision that asked about a call."""
    claimed = decision_id if decision_id and decision_id.isascii() and decision_id.isprintable() else None
    row = claimed and tx.database.one("SELECT decision_id FROM approvals WHERE decision_id = ?", claimed)
    row = row or tx.database.one("SELECT decision_id FROM approvals WHERE request = ? ORDER BY 1 DESC", request)
    if row and (file := tx.records.archive_of(row[0])):  # Taken for a new call, it could run a second time.
        raise refusals.archived(file).error("The call", row[0])
    return found if row and (found := tx.decision(row[0])).opening.workspace_id == workspace_id else None


def deferred(tx: Transaction, keys: tuple[str, ...]) -> Decision | None:
    """The decision that the same call continues: one that can still run, or a rejection that has not expired."""
    for (decision_id,) in (row for key in keys for row in tx.database.run(_DEFERRED, key)):
        decision = tx.decision(decision_id)
        is_open = decision.status in ("pending", "rejected") or decision.is_revoked
        if is_open and not decision.is_expired(tx.now):
            return decision
    return None


def ahead_of_deferred(keys: tuple[str, ...]) -> list[Query]:
    return [(_DEFERRED, (key,)) for key in keys]


def waiting(records: Records, workspace_id: str | None = None) -> list[tuple[str, str]]:
    """The id and expiry of each unanswered call, soonest to expire first."""
    query = f"""SELECT decision_id, expires_at, workspace_id FROM approvals JOIN decisions USING (decision_id)
        WHERE expires_at > ? AND {_unanswered(records)} ORDER BY expires_at"""  # noqa: S608
    return [
        (row[0], row[1])
        for row in records.database.run(query, timestamp(records.database.now()))
        if workspace_id in (None, row[2])
    ]


def count_waiting(records: Records, workspace_id: str) -> tuple[int, str | None]:
    """And when the oldest of them began."""
    query = f"""SELECT count(*), min(created_at) FROM approvals CROSS JOIN decisions WHERE expires_at > ?
        AND {_unanswered(records)} AND decisions.decision_id = approvals.decision_id AND workspace_id || '' = ?"""  # noqa: S608
    count, since = records.database.run(query, timestamp(records.database.now()), workspace_id)[0]
    return count, since


def _unanswered(records: Records) -> str:
    """Version 1 of the ledger had no column for the reviewer, and held no arguments after the answer."""
    return "arguments IS NOT NULL" + (" AND reviewer IS NULL" if records.version > 1 else "")


def with_reviewers(records: Records, latest_calls: int) -> list[Body]:
    """The events that name a reviewer, among the latest calls that asked, newest first. They are not verified."""
    query = """SELECT events.seq, body FROM (SELECT decision_id FROM approvals ORDER BY 1 DESC LIMIT ?) AS latest
        CROSS JOIN decisions CROSS JOIN events WHERE decisions.decision_id = latest.decision_id
        AND events.decision = decisions.seq AND body LIKE ? ORDER BY 1 DESC"""
    found = []
    for seq, text in records.database.run(query, latest_calls, '%"reviewer":"%'):
        with suppress(Invalid):  # One altered call must not hide the rest.
            found.append(parse_body(seq, str(text).encode()))
    return found


def overdue(tx: Transaction, now: str, most: int) -> list[str]:
    rows = tx.database.run("SELECT decision_id FROM approvals WHERE expires_at <= ? LIMIT ?", now, most)
    return [decision_id for (decision_id,) in rows]


def unswept(records: Records, after: tuple[str, str], until: str, most: int) -> list[tuple[str, str]]:
    """The expiry and id of calls whose time is up and that no bridge has ended yet, in that order."""
    query = """SELECT expires_at, decision_id FROM approvals JOIN decisions USING (decision_id)
        WHERE (expires_at, decision_id) > (?, ?) AND expires_at <= ? ORDER BY 1, 2 LIMIT ?"""
    return [(row[0], row[1]) for row in records.database.run(query, *after, until, most)]


def arguments(tx: Transaction, decision: Decision) -> bytes | None:
    """Their canonical encoding, checked against the signed commitment. None once the call has started or ended."""
    decision_id = decision.decision_id
    row = tx.database.one("SELECT * FROM approvals WHERE decision_id = ?", decision_id)
    if not row or row[3] is None or tx.records.is_erased(decision_id):
        return None
    # Version 1 of the ledger held no circumstances after the arguments, and encrypted under the id alone.
    held = tx.secret.decrypt(tx.salts(decision_id).owner("arguments") if any(row[4:]) else decision_id, row[3])
    if not are_committed(tx, decision, held):
        raise Invalid(f"The arguments held for {decision_id} are not the ones that were signed.")
    return held


def circumstances(tx: Transaction, decision_id: str) -> Circumstances:
    row = tx.database.one("SELECT circumstances FROM approvals WHERE decision_id = ?", decision_id)
    if not row or row[0] is None or tx.records.is_erased(decision_id):
        return Circumstances()
    held = tx.secret.decrypt(tx.salts(decision_id).owner("circumstances"), row[0])
    return msgspec.msgpack.decode(held, type=Circumstances)


def are_committed(tx: Transaction, decision: Decision, encoded: bytes | None) -> bool:
    """Whether these are the arguments that the decision began with."""
    salt = tx.salts(decision.decision_id).salt(decision.opening.event_id, "arguments")
    return encoded is not None and commitment(salt, encoded) == decision.action.get("arguments_commitment")
