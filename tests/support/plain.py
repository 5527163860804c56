"""Calls with no framework, and all that they leave in a ledger."""

from spanseal import Denied

_TABLES = {
    "sqlite": "SELECT name FROM sqlite_master WHERE type = 'table'",
    "postgres": "SELECT tablename FROM pg_tables WHERE schemaname = 'spanseal'",
}


def denial(bridge, tool, /, *result, **arguments):
    """Why the call was denied, or None if it ran and returned `result`."""
    try:
        with bridge.authorize(tool, arguments) as permit:
            if result:
                (permit.result,) = result
    except Denied as error:
        return str(error)
    return None


def stored_values(world):
    """Every cell of every table on either store, and a SQLite ledger's files."""
    tables = [name for (name,) in world.sql(_TABLES["sqlite" if world.location.path else "postgres"])]
    assert "events" in tables
    cells = (cell for table in tables for row in world.sql(f"SELECT * FROM {table}") for cell in row)
    return b"\n".join(cell if isinstance(cell, bytes) else str(cell).encode() for cell in cells) + world.stored_bytes()
