"""Reads a ledger in the order of its log. Nothing read here is trusted until `audit` has checked it."""

from collections.abc import Collection, Iterator

from msgspec import Struct
from msgspec.structs import astuple

from spanseal.evidence.events import Event
from spanseal.ledger.database import Row
from spanseal.ledger.records import Records, parse_events


class Stored(Struct, frozen=True, gc=False):
    """An event's row, unparsed so that a bad one spoils only itself. SQLite lets any column hold any type."""

    seq: int
    body: object
    previous: object
    chain_hash: object
    signature: object
    key_id: str
    decision: int  # The seq of its decision's first event.
    subtrees: object

    def parse(self) -> Event:
        return parse_events([astuple(self)[:-1]])[0]


_STORED = f"SELECT {', '.join(Stored.__struct_fields__)} FROM events"  # noqa: S608


def events_after(records: Records, seq: int, limit: int) -> list[Stored]:
    where = f"WHERE seq > {seq:d}" if seq else ""  # From the start, a row that was put before the first counts too.
    return [Stored(*row) for row in records.database.run(f"{_STORED} {where} ORDER BY seq LIMIT {limit:d}")]


def earlier_events(records: Records, event: Stored) -> list[Stored]:
    """Those of the same decision."""
    query = f"{_STORED} WHERE decision = ? AND seq < ? ORDER BY seq"
    return [Stored(*row) for row in records.database.run(query, event.decision, event.seq)]


def leading_into(records: Records, seqs: range) -> Iterator[Stored]:
    """The earlier events of the decisions that reach into a range."""
    reaching = "SELECT decision FROM events WHERE seq BETWEEN ? AND ? AND decision < ?"
    query = f"{_STORED} WHERE decision IN ({reaching}) AND seq < ? ORDER BY seq"
    return (Stored(*row) for row in records.database.stream(query, seqs[0], seqs[-1], seqs[0], seqs[0]))


def bodies(records: Records, seqs: range) -> Iterator[Row]:
    query = "SELECT seq, body FROM events WHERE seq >= ? AND seq < ? ORDER BY seq"
    return records.database.stream(query, seqs.start, seqs.stop)


def index_rows(records: Records, decisions: Collection[int]) -> dict[int, tuple[Row, int | None]]:
    """Each decision's row in the index, with as many of `Entry`'s fields as are stored, and its last event's seq."""
    if not decisions:
        return {}
    last = "(SELECT max(seq) FROM events WHERE decision = entry.seq)"
    wanted = f"{records.select_entries} WHERE seq IN ({', '.join(f'{seq:d}' for seq in decisions)})"
    rows = records.database.run(f"SELECT entry.*, {last} FROM ({wanted}) entry")  # noqa: S608
    return {row[0]: (row[:-1], row[-1]) for row in rows}


def halt_rows(records: Records) -> dict[str, object]:
    """The halts that the gate will find, each with its end."""
    rows = records.database.run("SELECT decision_id, until FROM halts") if records.version > 1 else []
    return {str(halt_id): until for halt_id, until in rows}


def erased_among(records: Records, decisions: Collection[int]) -> set[int]:
    query = f"SELECT seq FROM decisions WHERE seed IS NULL AND seq IN ({', '.join(f'{seq:d}' for seq in decisions)})"  # noqa: S608
    return {seq for (seq,) in records.database.run(query)}


def count_decisions(records: Records) -> int:
    return int(records.database.run("SELECT count(*) FROM decisions")[0][0])


def decision_without_events(records: Records) -> str | None:
    first_event = "SELECT 1 FROM events WHERE events.seq = decisions.seq AND decision = decisions.seq"
    row = records.database.one(f"SELECT decision_id FROM decisions WHERE NOT EXISTS ({first_event}) LIMIT 1")  # noqa: S608
    return str(row[0]) if row else None


def last_seq(records: Records) -> int:
    """It can be read even where the head was altered."""
    return int(records.database.run("SELECT coalesce(max(seq), 0) FROM events")[0][0])
