"""The halts in force. The table finds them, and their signed decisions say what they stop."""

from datetime import timedelta

import msgspec
from msgspec.structs import replace

from spanseal.errors import BadInput, Invalid
from spanseal.evidence.canonical import plain
from spanseal.evidence.commitments import new_seed
from spanseal.evidence.events import Actor, new_id, timestamp
from spanseal.evidence.halts import Halt
from spanseal.evidence.payloads import notice
from spanseal.ledger.records import Filter, Records
from spanseal.ledger.transaction import Transaction

_ALL = "SELECT decision_id, until FROM halts ORDER BY decision_id"
AHEAD = [(_ALL, ())]  # What `in_force` asks.


def impose(tx: Transaction, halt: Halt, actor: Actor, lasting: timedelta | None = None) -> str:
    """Returns the halt's decision id. A slow clock does not shorten it."""
    if lasting:
        halt = replace(halt, until=timestamp(tx.clock.at_the_latest + lasting))
    decision_id = new_id("dec")
    draft = notice("halt", actor, plain(msgspec.to_builtins(halt)))
    tx.create(decision_id, halt.workspace or "default", draft, new_seed())
    tx.database.run("INSERT INTO halts VALUES (?, ?)", decision_id, halt.until)
    tx.remembered.pop("halts", None)
    return decision_id


def lift(tx: Transaction, halt_id: str, reason: str, actor: Actor) -> str:
    """It goes by the signed decisions, as a verifier does, so a halt whose row was deleted can still be lifted."""
    halt = tx.decision(halt_id).halt if tx.exists(halt_id) else None
    if halt is None or halt.is_over(tx.now) or (halt_id not in in_force(tx) and _was_lifted(tx, halt_id)):
        raise BadInput(f"{halt_id} is not a halt that is in force. `spanseal status` lists those.")
    decision_id, draft = new_id("dec"), notice("halt", actor, {"lifts": halt_id, "reason": reason})
    tx.create(decision_id, halt.workspace or "default", draft, new_seed())
    tx.database.run("DELETE FROM halts WHERE decision_id = ?", halt_id)
    tx.remembered.pop("halts", None)
    return decision_id


def in_force(tx: Transaction) -> dict[str, Halt]:
    """By decision id. Some may be over by now. Their rows stay, since another worker's clock can be behind."""
    if "halts" not in tx.remembered:
        tx.remembered["halts"] = {halt_id: _signed(tx, halt_id) for halt_id in ids(tx.records, tx.now)}
    halts: dict[str, Halt] = tx.remembered["halts"]
    return halts


def ids(records: Records, now: str) -> list[str]:
    rows = records.database.run(_ALL) if records.version > 1 else []
    return [halt_id for halt_id, until in rows if until is None or until > now]


def _was_lifted(tx: Transaction, halt_id: str) -> bool:
    later = list(tx.records.entries(Filter(kind="halt", from_seq=tx.events(halt_id)[0].seq)))
    return any(tx.decision(entry.decision_id).action.get("lifts") == halt_id for entry in later)


def _signed(tx: Transaction, halt_id: str) -> Halt:
    if tx.exists(halt_id) and (halt := tx.decision(halt_id).halt):
        return halt
    raise Invalid(f"The halt {halt_id} is missing.")
