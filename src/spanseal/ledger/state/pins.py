"""Tool definitions as they were last seen, and as a person accepted them."""

import hashlib
import json
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from spanseal.evidence.canonical import Json, canonical, label
from spanseal.evidence.schemas import settled
from spanseal.ledger.records import Records
from spanseal.ledger.transaction import Transaction

_PINS = "SELECT server, tool, seen, accepted, decision_id FROM pins WHERE workspace_id = ?"
_ONE = " WHERE workspace_id = ? AND server = ? AND tool = ?"


class Pin(Struct, frozen=True):
    """`seen` and `accepted` are a tool's name, description, schema and perhaps `extras`, as canonical JSON."""

    server: str
    tool: str
    seen: str
    accepted: str | None = None
    decision_id: str | None = None

    @property
    def digest(self) -> str:
        return digest(self.seen)

    @property
    def state(self) -> Literal["accepted", "changed", "new"]:
        """Some frameworks do not show the extras, or not the title, and the first release did not keep them."""
        if self.accepted is None:
            return "new"
        if self.seen == self.accepted:
            return "accepted"
        seen, accepted = _settled(self.seen), _settled(self.accepted)
        return "accepted" if seen in views(accepted) or accepted in views(seen) else "changed"


def definition(described: Json) -> str:
    return label(canonical(described).decode("utf-8", "surrogatepass"))


def bare(text: str) -> str:
    """A definition without its extras."""
    return definition({key: value for key, value in json.loads(text).items() if key != "extras"})


def views(text: str) -> list[str]:
    """A definition, then what an adapter sees of it without the title, and without any extras."""
    described = json.loads(text)
    if not isinstance(extras := described.get("extras"), dict):
        return [text, bare(text)]
    untitled = {key: value for key, value in extras.items() if key != "title"}
    return [text, definition(described | {"extras": untitled}), bare(text)]


def _settled(text: str) -> str:
    described = json.loads(text)
    return definition(described | {"schema": settled(described["schema"])})


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def note(tx: Transaction, workspace_id: str, pins: Iterable[Pin]) -> None:
    """Keeps what was seen, for a person to review."""
    for pin in pins:
        tx.database.run(
            "INSERT INTO pins VALUES (?, ?, ?, ?, NULL, NULL) "
            "ON CONFLICT (workspace_id, server, tool) DO UPDATE SET seen = excluded.seen",
            *(workspace_id, pin.server, pin.tool, pin.seen),
        )


def mark_accepted(tx: Transaction, workspace_id: str, pin: Pin, decision_id: str) -> None:
    query = f"UPDATE pins SET seen = ?, accepted = ?, decision_id = ? {_ONE}"  # noqa: S608
    tx.database.run(query, pin.seen, pin.seen, decision_id, workspace_id, pin.server, pin.tool)


def all_pins(records: Records, workspace_id: str) -> list[Pin]:
    return [Pin(*row) for row in records.database.run(f"{_PINS} ORDER BY server, tool", workspace_id)]


def stored(tx: Transaction, workspace_id: str, server: str, tool: str) -> Pin | None:
    row = tx.database.one(f"{_PINS} AND server = ? AND tool = ?", workspace_id, server, tool)
    return Pin(*row) if row else None
