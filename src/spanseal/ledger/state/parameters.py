"""The names of the parameters of each tool that was called, for `policy check` and `policy draft`."""

import json
from collections.abc import Callable, Iterator

from spanseal.evidence.canonical import Json
from spanseal.evidence.schemas import resolved
from spanseal.ledger.records import Records
from spanseal.ledger.transaction import Transaction

Paths = set[tuple[str, ...]]  # As ("order", "amount"). Nothing is known of what lies below the end of one.

MAX_LEVELS = 4
MAX_NAMES_CHARACTERS = 10_000  # A tool with more is noted without its nested fields, or else not at all.
_NOTE = """INSERT INTO parameters VALUES (?, ?, ?, ?)
    ON CONFLICT (workspace_id, agent, tool) DO UPDATE SET names = excluded.names"""


def note(tx: Transaction, workspace_id: str, agent: str, tool: str, schema: object) -> None:
    if (paths := _paths_in(schema)) is not None:
        tx.database.run_later(_NOTE, [(workspace_id, agent, tool, json.dumps(paths))])


def seen(records: Records, wanted: Callable[[str], bool] = lambda _workspace: True) -> dict[str, Paths]:
    """By tool, over all agents. Definitions that were recorded for pins count too."""
    noted = records.database.run("SELECT workspace_id, tool, names FROM parameters") if records.version > 2 else []
    pinned = records.database.run("SELECT workspace_id, tool, seen FROM pins")
    found: dict[str, Paths] = {}
    for workspace_id, tool, paths in (
        *((*row[:2], json.loads(row[2])) for row in noted),
        *((*row[:2], _paths_in(json.loads(row[2])["schema"])) for row in pinned),
    ):
        if paths is not None and wanted(workspace_id):
            found.setdefault(tool, set()).update(map(tuple, paths))
    return found


def _paths_in(schema: object) -> list[tuple[str, ...]] | None:
    if not isinstance(schema, dict) or _properties(schema) is None:
        return None
    for levels in (MAX_LEVELS, 1):
        paths, size = [], 0
        for path in _walk(schema, schema, levels):
            if (size := size + len(json.dumps(path))) > MAX_NAMES_CHARACTERS:
                break
            paths.append(path)
        else:
            return paths
    return None


def _walk(schema: Json, root: Json, levels: int) -> Iterator[tuple[str, ...]]:
    for name, declared in schema["properties"].items():
        if levels > 1 and _properties(inner := resolved(declared, root)):
            yield from ((str(name), *path) for path in _walk(inner, root, levels - 1))
        else:
            yield (str(name),)


def _properties(schema: Json) -> Json | None:
    """None unless the schema lists them all."""
    is_open = schema.get("additionalProperties") or schema.get("patternProperties")
    return listed if not is_open and isinstance(listed := schema.get("properties"), dict) else None
