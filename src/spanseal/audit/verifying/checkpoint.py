"""Proves that a ledger still extends a checkpoint that was kept elsewhere."""

from contextlib import suppress
from pathlib import Path

from spanseal.audit.text import read_text
from spanseal.audit.verifying.ledger import Audit
from spanseal.errors import BadInput, Invalid
from spanseal.evidence.checkpoints import Head, Note, open_checkpoint

MAX_CHECKPOINT_BYTES = 100_000


def check_checkpoint(audit: Audit, path: Path) -> Head:
    lines = read_text(path, MAX_CHECKPOINT_BYTES).strip().splitlines()
    note = "".join(line.strip() + "\n" for line in lines)
    try:
        head = _open(audit, note)
        if head.origin != audit.head.origin:
            raise Invalid(f"The checkpoint is of the ledger {head.origin}, and this is {audit.head.origin}.")
        if audit.root_at(head.size) != head.root:
            raise Invalid(f"The log's first {head.size:,} events are not the ones that it saw: they were rewritten.")
    except (BadInput, Invalid) as error:
        raise type(error)(f"{path}: {error}") from None
    return head


def _open(audit: Audit, note: str) -> Head:
    for key_id, key in audit.keys.items():
        try:
            head = open_checkpoint(note, [key])
        except Invalid:
            continue
        audit.key(key_id)  # The ledger's list of keys is not signed, so the key must be trusted too.
        return head
    with suppress(Invalid):
        if (claimed := Note.parse(note).head).origin == audit.head.origin:
            audit.root_at(claimed.size)  # An extract lacks the keys of other periods, and says that it cannot tell.
    raise Invalid("No key of this ledger signed the checkpoint. It was altered, or the ledger is not the same one.")
