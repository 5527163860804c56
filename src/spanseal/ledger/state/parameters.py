"""The names of the parameters of each tool that was called, for `policy check` and `policy draft`."""

import json
from collections.abc import Callable

from spanseal.ledger.records import Records
from spanseal.ledger.transaction import Transaction

MAX_NAMES_CHARACTERS = 10_000  # A tool with more is not noted.
_NOTE = """INSERT INTO parameters VALUES (?, ?, ?, ?)
    ON CONFLICT (workspace_id, agent, tool) DO UPDATE SET names = excluded.names"""


def names_in(schema: object) -> list[str] | None:
    """None unless the schema lists them all."""
    if not isinstance(schema, dict) or schema.get("additionalProperties") or schema.get("patternProperties"):
        return None
    properties = schema.get("properties")
    return sorted(map(str, properties)) if isinstance(properties, dict) else None


def note(tx: Transaction, workspace_id: str, agent: str, tool: str, schema: object) -> None:
    if (names := names_in(schema)) is not None and len(text := json.dumps(names)) <= MAX_NAMES_CHARACTERS:
        tx.database.run_later(_NOTE, [(workspace_id, agent, tool, text)])


def seen(records: Records, wanted: Callable[[str], bool] = lambda _workspace: True) -> dict[str, set[str]]:
    """By tool, over all agents. Definitions that were recorded for pins count too."""
    noted = records.database.run("SELECT workspace_id, tool, names FROM parameters") if records.version > 2 else []
    pinned = records.database.run("SELECT workspace_id, tool, seen FROM pins")
    found: dict[str, set[str]] = {}
    for workspace_id, tool, names in (
        *((*row[:2], json.loads(row[2])) for row in noted),
        *((*row[:2], names_in(json.loads(row[2])["schema"])) for row in pinned),
    ):
        if names is not None and wanted(workspace_id):
            found.setdefault(tool, set()).update(names)
    return found
