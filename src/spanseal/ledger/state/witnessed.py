"""The checkpoints that outsiders cosigned or stamped. Nothing read here is trusted until `audit` has checked it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from spanseal.errors import BadInput, Invalid
from spanseal.evidence.checkpoints import Note
from spanseal.evidence.events import timestamp
from spanseal.ledger.database import Database
from spanseal.ledger.records import Records

STAMPED = "+rfc3161"  # Among `signers`, where no witness's name can begin with a plus.


class Attested(NamedTuple):
    size: int
    note: str  # The log's own signature, and then the witnesses'.
    stamp: bytes | None

    def parse(self) -> Note:
        try:
            if (note := Note.parse(self.note)).head.size == self.size:
                return note
        except BadInput:
            pass
        raise Invalid(f"The witnessed checkpoint at event {self.size:,} was altered.")


def keep(database: Database[Any], new: Attested) -> None:
    """Adds to what is known of that head. Each signer's first word stays, since it proves the earliest time."""
    note, stamp = new.note, new.stamp
    if old := at(Records(database), new.size):
        known = set(_signers(old.parse()))
        lines = zip(_signers(new.parse()), new.note.partition("\n\n")[2].splitlines(keepends=True), strict=True)
        note, stamp = old.note + "".join(line for signer, line in lines if signer not in known), old.stamp or stamp
    signers = " ".join(sorted(_signers(Note.parse(note))[1:] + [STAMPED] * bool(stamp)))
    database.run(
        "INSERT INTO witnessed VALUES (?, ?, ?, ?, ?) ON CONFLICT (size) "
        "DO UPDATE SET signers = excluded.signers, note = excluded.note, stamp = excluded.stamp",
        *(new.size, signers, timestamp(), note, stamp),
    )


def at(records: Records, size: int) -> Attested | None:
    return _one(records, "WHERE size = ?", size)


def latest(records: Records) -> Attested | None:
    return _one(records, "ORDER BY size DESC LIMIT 1")


def reach(records: Records) -> dict[str, tuple[int, str]]:
    """For each signer, the size of its latest head and when that was stored."""
    found: dict[str, tuple[int, str]] = {}
    for size, signers in sorted(_nearest(records, "max", "size >= ?", 0)):
        [(stored_at,)] = records.database.run("SELECT stored_at FROM witnessed WHERE size = ?", size)
        found |= dict.fromkeys(signers, (size, stored_at))
    return found


def around(records: Records, seqs: Sequence[int], most: int) -> Iterator[Attested]:
    """The heads that say most about these events, oldest first.

    They are the newest before each of at most `most` of the events, and the nearest on both sides of the last.
    A quorum is not known here, and a witness may have been down. So there each set of signers gets its nearest.
    """
    if records.version == 1 or not seqs:
        return
    sizes = {
        *_adding_signers(sorted(_nearest(records, "max", "size < ?", seqs[-1]), reverse=True)),
        *_adding_signers(sorted(_nearest(records, "min", "size BETWEEN ? AND ?", seqs[-1], records.seal().size))),
    }
    for seq in seqs[:: -(-len(seqs) // most)] if sizes else ():
        sizes.update(records.database.run("SELECT max(size) FROM witnessed WHERE size < ?", seq)[0])
    yield from filter(None, (at(records, size) for size in sorted(sizes - {None})))


def _one(records: Records, clause: str, *values: int) -> Attested | None:
    query = f"SELECT size, note, stamp FROM witnessed {clause}"  # noqa: S608
    if not (row := records.database.one(query, *values) if records.version > 1 else None):
        return None
    if not isinstance(row[1], str) or not isinstance(row[2], bytes | None):
        raise Invalid(f"The witnessed checkpoint at event {row[0]:,} was altered.")
    return Attested(*row)


def _nearest(records: Records, end: str, condition: str, *values: int) -> list[tuple[int, list[str]]]:
    query = f"SELECT {end}(size), signers FROM witnessed WHERE {condition} GROUP BY signers"  # noqa: S608
    rows = records.database.run(query, *values) if records.version > 1 else []
    return [(size, str(signers).split()) for size, signers in rows]


def _adding_signers(heads: Iterable[tuple[int, list[str]]]) -> Iterator[int]:
    """Leaves out a head whose signers all signed one that came before it."""
    kept: list[set[str]] = []
    for size, signers in heads:
        if not any(earlier.issuperset(signers) for earlier in kept):
            kept.append(set(signers))
            yield size


def _signers(note: Note) -> list[str]:
    return [f"{name}+{stamp[:4].hex()}" for name, stamp in note.signatures]
