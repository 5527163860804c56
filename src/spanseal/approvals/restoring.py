"""Accepts a ledger that was lost or restored from a backup, and takes back the authority that it may have regained."""

from typing import NamedTuple

from spanseal.approvals import reviews
from spanseal.evidence import refusals
from spanseal.evidence.commitments import new_seed
from spanseal.evidence.events import Actor, new_id
from spanseal.evidence.payloads import notice
from spanseal.ledger import rotation
from spanseal.ledger.heads import Heads
from spanseal.ledger.keyring import CURRENT_KEY_FILE, read_public_key
from spanseal.ledger.records import Filter
from spanseal.ledger.state import facts, history
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Writer


class Restored(NamedTuple):
    decision_id: str
    events: int  # How many the ledger had.
    seen: int  # How many this copy of the keys folder had seen.
    voided: int
    rotated_to: str | None


def accept(writer: Writer, heads: Heads, operator: Actor) -> Restored:
    """`writer` was opened for `restoring`. It is one commit, so a kill leaves the ledger refused as before."""
    notes, current = heads.notes().values(), writer.keyring.folder / CURRENT_KEY_FILE
    key = read_public_key(current) if current.exists() else None

    def job(tx: Transaction) -> tuple[Restored, int]:
        # Above that of any earlier restore, which other copies of the folder may have seen and this ledger lacks.
        generation = max(int(tx.database.now().timestamp()), tx.generation, *(note.generation for note in notes)) + 1
        pending = [entry.decision_id for entry in tx.records.entries(Filter(kind="tool", status="pending"))]
        voided = [each for each in pending if tx.can_extend(each)]  # The gate refuses the others all the same.
        for each in voided:
            reviews.end(tx, each, refusals.RESTORED)
        facts.doubt_all(tx)
        history.doubt_marks(tx)
        # A key that was retired after the backup may have been stolen.
        rotated_to = key.key_id if key and key.key_id not in tx.records.public_keys() else None
        if rotated_to:
            rotation.hand_over(tx, writer.keyring.signer(rotated_to).public_key)
        seen = max(notes).size if notes else 0
        done = Restored(new_id("dec"), tx.head.size, seen, len(voided), rotated_to)
        action = {"generation": generation, "events": done.events, "seen": seen, "voided": done.voided}
        tx.create(done.decision_id, "default", notice("restored", operator, action), new_seed())
        return done, generation

    (done, generation), head = writer.commit_blocking(job)
    heads.note(head, generation)
    return done
