"""What is left of archived decisions: their ids, and their events' hashes, so that every earlier head can be proved."""

import hashlib
import json
import struct
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from spanseal.errors import Invalid
from spanseal.evidence.payloads import trace_id_of
from spanseal.ledger.records import Entry, Records
from spanseal.ledger.state.nesting import Nesting, reached
from spanseal.ledger.transaction import Transaction

_SEQ = struct.Struct(">q")
# Each of these is about a row of `decisions`. `last` is the archive's last seq.
_GOES_ON = """(EXISTS (SELECT 1 FROM events WHERE decision = decisions.seq AND seq > {last:d})
    OR EXISTS (SELECT 1 FROM decisions child WHERE parent_decision_id = decisions.decision_id AND seq > {last:d}))"""
_IN_FORCE = f"""kind NOT IN ('run', 'tool') OR {_GOES_ON}
    OR EXISTS (SELECT 1 FROM outbox WHERE decision_id = decisions.decision_id)
    OR EXISTS (SELECT 1 FROM retained WHERE decision_id = decisions.decision_id AND expires_at > ?)
    OR decision_id IN (SELECT decision_id FROM facts)
    OR decision_id IN (SELECT decision_id FROM approvals WHERE expires_at IS NOT NULL)"""  # noqa: S608


class Stored(NamedTuple):
    """An archive's row. Only its signed decision vouches for it."""

    last: int
    path: str  # Where it was written.
    kept: frozenset[int]  # The first seq of each decision that stays.


def latest(records: Records) -> Stored | None:
    if not (newest := records.newest_archive()):
        return None
    [(path, kept)] = records.database.run("SELECT path, kept FROM archives WHERE last_seq = ?", newest.last)
    if not isinstance(kept, bytes) or len(kept) % _SEQ.size:
        raise Invalid("The list of the decisions that the last archive kept was altered.")
    return Stored(newest.last, str(path), frozenset(seq for (seq,) in _SEQ.iter_unpack(kept)))


def files(records: Records) -> list[str]:
    """Their names, oldest first."""
    rows = records.database.run("SELECT path FROM archives ORDER BY last_seq") if records.version > 1 else []
    return [PurePath(str(path)).name for (path,) in rows]


def add(tx: Transaction, decision_id: str, archive: Stored) -> None:
    kept = b"".join(map(_SEQ.pack, sorted(archive.kept)))
    tx.database.run("UPDATE archives SET kept = ?", b"")  # Only the latest list counts.
    tx.database.run("INSERT INTO archives VALUES (?, ?, ?, ?)", archive.last, decision_id, archive.path, kept)


def begun_by(records: Records, last: int) -> Iterator[Entry]:
    query = f"{records.select_entries} WHERE seq <= ? ORDER BY seq"
    return (Entry(*row) for row in records.database.stream(query, last))


def count_events(records: Records, last: int) -> int:
    return int(records.database.run("SELECT count(*) FROM events WHERE seq <= ?", last)[0][0])


def count_leaves(records: Records) -> int:
    return int(records.database.run("SELECT count(*) FROM archived_leaves")[0][0])


def ids_digest(records: Records, last: int) -> str:
    """Over each decision that began by `last`, with its last event by then. Removing decisions does not change it."""
    query = f"""SELECT decision_id, last_seq FROM archived UNION ALL
        SELECT decision_id, (SELECT max(seq) FROM events WHERE decision = decisions.seq AND seq <= {last:d})
        FROM decisions WHERE seq <= {last:d} ORDER BY 2"""  # noqa: S608
    digest = hashlib.sha256()
    for row in records.database.stream(query):
        digest.update(json.dumps(row, separators=(",", ":"), default=repr).encode() + b"\n")
    return digest.hexdigest()


def ids_fit_leaves(records: Records) -> bool:
    """Whether each removed decision ends at a removed event, and the last of those ends a decision."""
    stray = "SELECT 1 FROM archived WHERE NOT EXISTS (SELECT 1 FROM archived_leaves WHERE seq = last_seq) LIMIT 1"
    [ends] = records.database.run("SELECT (SELECT max(last_seq) FROM archived), (SELECT max(seq) FROM archived_leaves)")
    return ends[0] == ends[1] and not records.database.one(stray)


def in_force(records: Records, last: int, now: str) -> set[int]:
    """The decisions that began by `last`, and that working state or a later event still needs.

    Pins, halts, policies, keys, erasures and archives are few, and always stay.
    """
    query = f"SELECT seq FROM decisions WHERE seq <= {last:d} AND ({_IN_FORCE.format(last=last)})"  # noqa: S608
    return {seq for (seq,) in records.database.stream(query, now)}


def with_their_runs(records: Records, kept: Collection[int], last: int) -> set[int]:
    """A run stays or goes with all that happened in it. Otherwise `erase` could not get from one part to the rest."""
    nesting, entries = Nesting(records), [entry for entry in begun_by(records, last) if entry.seq in kept]
    return {*kept, *reached(entries, lambda entry: (each for each in nesting.beside(entry) if each.seq <= last))}


def last_hash(records: Records, decision: int, last: int) -> bytes:
    query = "SELECT chain_hash FROM events WHERE decision = ? AND seq <= ? ORDER BY seq DESC LIMIT 1"
    row = records.database.one(query, decision, last)
    if not row or not isinstance(row[0], bytes):
        raise Invalid(f"The decision that begins at event {decision:,} is to stay in the ledger, and is missing.")
    return row[0]


def count_due(records: Records, archive: Stored) -> int:
    """How many of the decisions that the archive holds whole are still to be removed."""
    query = f"SELECT seq FROM decisions WHERE seq <= {archive.last:d} AND NOT {_GOES_ON.format(last=archive.last)}"  # noqa: S608
    return sum(seq not in archive.kept for (seq,) in records.database.stream(query))


def remove(tx: Transaction, archive: Stored, after: int, most: int) -> tuple[int, int]:
    """Looks at the next decisions. Returns the seq to go on after, and how many it removed.

    One that has had an event since the archive was written stays.
    """
    query = f"{tx.records.select_entries} WHERE seq > ? AND seq <= ? AND NOT {_GOES_ON.format(last=archive.last)}"
    entries = [Entry(*row) for row in tx.database.run(f"{query} ORDER BY seq LIMIT ?", after, archive.last, most)]
    going = [entry for entry in entries if entry.seq not in archive.kept]
    _remove(tx, going)
    return entries[-1].seq if len(entries) == most else archive.last, len(going)


def require_rights(tx: Transaction) -> None:
    """Raises `NotPermitted` for a role that could sign a removal and not carry it out."""
    for table in ("events", "decisions", "traces", "archives"):
        tx.database.run(f"DELETE FROM {table} WHERE 1 = 0")  # noqa: S608


def _remove(tx: Transaction, entries: Sequence[Entry]) -> None:
    if not entries:
        return
    seqs, ids, links = _listed([entry.seq for entry in entries]), [], set()
    for entry in entries:
        events = tx.records.events(entry)
        ids.append((entry.decision_id, events[-1].seq))
        links |= {(trace_id, entry.seq) for event in events if (trace_id := trace_id_of(event.body))}
    tx.database.run_many("INSERT INTO archived VALUES (?, ?)", ids)
    leaves = f"SELECT seq, chain_hash, subtrees FROM events WHERE decision IN {seqs}"  # noqa: S608
    tx.database.run(f"INSERT INTO archived_leaves {leaves}")
    tx.database.run_many("DELETE FROM traces WHERE trace_id = ? AND decision = ?", list(links))
    tx.database.run(f"DELETE FROM events WHERE decision IN {seqs}")  # noqa: S608
    tx.database.run(f"DELETE FROM decisions WHERE seq IN {seqs}")  # noqa: S608


def _listed(seqs: Collection[int]) -> str:
    return f"({', '.join(f'{seq:d}' for seq in seqs)})"
