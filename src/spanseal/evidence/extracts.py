"""The format of an extract: an unbroken range of the log, with all that is needed to verify it alone."""

import hashlib
import re
from typing import Annotated

import msgspec
from msgspec import Struct

from spanseal.evidence.events import Event

FORMAT = "spanseal/extract/1"

MANIFEST = "extract.json"
SIGNATURE = "extract.signature"
EVENTS = "events.jsonl"
EARLIER = "earlier-events.jsonl"
DISCLOSURES = "disclosures.jsonl"
TREE = "log/tree.json"
KEYS = "keys/"

README = b"""This extract holds an unbroken range of a signed log of AI agents' actions.

Check it against a public key that you got from the operator by another route, then make a spreadsheet of it:

    spanseal verify EXTRACT.zip --key operator.pem
    spanseal report EXTRACT.zip --key operator.pem --csv -o calls.csv

The keys inside the extract show only that its files agree with each other.
"""

Seq = Annotated[int, msgspec.Meta(ge=1, lt=10**18)]
Hash = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
MOMENT = re.compile(r"\A[0-9]{4}-[0-9-]{5}T[0-9:]{8}\.[0-9]{6}\+00:00\Z")  # Only these sort as text.
Moment = Annotated[str, msgspec.Meta(pattern=MOMENT.pattern)]


class Period(Struct, frozen=True):
    """From `since` up to, but not including, `until`. Either end can be open."""

    since: Moment | None = None
    until: Moment | None = None

    def __contains__(self, moment: str) -> bool:
        return (self.since is None or self.since <= moment) and (self.until is None or moment < self.until)


class Attested(Struct, frozen=True):
    size: int
    sha256: str


class Manifest(Struct, frozen=True):
    format: str
    first: Seq
    last: Seq
    period: Period  # What was asked for. The events show how far they cover it.
    key_id: str
    files: dict[str, Attested]


class Tree(Struct, frozen=True):
    """The hashes that tie the range to the checkpoint."""

    before: list[Hash]  # The complete subtrees over the events before the range, largest first.
    last: dict[str, Hash]  # Those beside the last event's path to the root, as "level/end".


class Proof(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    previous_chain_hash: str
    chain_hash: str
    signature: bytes
    key_id: str
    inclusion: tuple[Hash, ...] = ()  # Only for an event before the range: its audit path.


class Placed(Struct, frozen=True, forbid_unknown_fields=True):
    """What a line adds to an event's signed body."""

    proof: Proof
    seq: Seq
    decision_seq: Seq  # That of its decision's first event.


_SEAM = b',"proof":'
_ENCODER, _DECODER = msgspec.json.Encoder(), msgspec.json.Decoder(Placed)


def manifest_digest(manifest: bytes) -> bytes:
    """What the signature is over. The prefix keeps it from standing for anything else that the key signs."""
    return hashlib.sha256(b"spanseal extract\n" + manifest).digest()


def event_line(event: Event, decision_seq: int, inclusion: tuple[str, ...] = ()) -> bytes:
    """One JSON object that begins with the very bytes that were signed, so that no reader must encode them again."""
    proof = Proof(event.previous.hex(), event.chain_hash.hex(), event.signature, event.key_id, inclusion)
    return b"%b,%b\n" % (event.signed[:-1], _ENCODER.encode(Placed(proof, event.seq, decision_seq))[1:])


def split_line(line: bytes) -> tuple[str, Placed]:
    """The signed body and the rest. Raises `ValueError`."""
    seam = line.rindex(_SEAM)
    return line[:seam].decode() + "}", _DECODER.decode(b"{" + line[seam + 1 :])
