"""Pins: a tool may be called only as it was described when a person accepted it."""

import hashlib
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from spanseal.errors import BadInput
from spanseal.evidence.canonical import canonical, label
from spanseal.evidence.commitments import new_seed
from spanseal.evidence.events import CREATED, Actor, Draft, new_id
from spanseal.evidence.payloads import FORMAT_VERSION, Header, opening_payload
from spanseal.gate.case import Refusal, Tool
from spanseal.ledger.records import Records
from spanseal.ledger.transaction import Transaction
from spanseal.policy.protocol import PolicySettings

LOCAL_SERVER = "(local)"


class Pin(Struct, frozen=True):
    """`seen` and `accepted` are a tool's name, description and schema, as canonical JSON."""

    server: str
    tool: str
    seen: str
    accepted: str | None = None
    decision_id: str | None = None

    @classmethod
    def of(cls, tool: Tool) -> "Pin":
        described = {"name": tool.name, "description": tool.description, "schema": tool.schema}
        text = label(canonical(described).decode("utf-8", "surrogatepass"))
        return cls(label(tool.server or LOCAL_SERVER), label(tool.name), text)

    @property
    def digest(self) -> str:
        return _digest(self.seen)

    @property
    def state(self) -> Literal["accepted", "changed", "new"]:
        return "new" if self.accepted is None else "accepted" if self.accepted == self.seen else "changed"


def applies(policy_settings: PolicySettings, tool: Tool) -> bool:
    return policy_settings.pins == "all" or (policy_settings.pins == "mcp" and tool.server is not None)


def note(tx: Transaction, workspace_id: str, pins: Iterable[Pin]) -> None:
    """Keeps what was seen, for a person to review."""
    for pin in pins:
        tx.database.run(
            "INSERT INTO pins VALUES (?, ?, ?, ?, NULL, NULL) "
            "ON CONFLICT (workspace_id, server, tool) DO UPDATE SET seen = excluded.seen",
            *(workspace_id, pin.server, pin.tool, pin.seen),
        )


def refusal(tx: Transaction, workspace_id: str, tool: Tool) -> Refusal | None:
    seen = Pin.of(tool)
    stored = _stored(tx, workspace_id, seen.server, seen.tool)
    if stored and stored.decision_id:
        acceptance = tx.decision(stored.decision_id)  # The signed event counts, not the table.
        signed = (acceptance.header.kind, acceptance.opening.workspace_id, acceptance.action.get("server"))
        if signed == ("pin", workspace_id, seen.server) and acceptance.action["digest"] == seen.digest:
            return None
    note(tx, workspace_id, [seen])
    state = "has changed since it was accepted" if stored and stored.decision_id else "is new"
    return Refusal("pin", f"This tool of {seen.server} {state}. A person must run `spanseal pins accept`.", "pins")


def accept(tx: Transaction, workspace_id: str, shown: Pin, reviewer: str) -> str:
    """Signs the acceptance of the definition that the reviewer was shown. Returns its decision id."""
    stored = _stored(tx, workspace_id, shown.server, shown.tool)
    if stored is None or stored.seen != shown.seen:
        raise BadInput(f"{shown.tool} of {shown.server} changed again while you were looking. Review it anew.")
    action = {
        "server": shown.server,
        "tool": shown.tool,
        "digest": shown.digest,
        "replaces": _digest(stored.accepted) if stored.accepted else None,
    }
    payload = opening_payload(
        Header(FORMAT_VERSION, "pin"),
        "pin_acceptance",
        agent={"id": "spanseal"},
        context={"reviewer": reviewer, "assurance": "asserted"},
        action=action,
    )
    decision_id = new_id("dec")
    tx.create(decision_id, workspace_id, Draft(CREATED, Actor("human", reviewer), payload), new_seed())
    tx.database.run(
        "UPDATE pins SET accepted = seen, decision_id = ? WHERE workspace_id = ? AND server = ? AND tool = ?",
        *(decision_id, workspace_id, shown.server, shown.tool),
    )
    return decision_id


_PINS = "SELECT server, tool, seen, accepted, decision_id FROM pins WHERE workspace_id = ?"


def all_pins(records: Records, workspace_id: str) -> list[Pin]:
    return [Pin(*row) for row in records.database.run(f"{_PINS} ORDER BY server, tool", workspace_id)]


def _stored(tx: Transaction, workspace_id: str, server: str, tool: str) -> Pin | None:
    row = tx.database.one(f"{_PINS} AND server = ? AND tool = ?", workspace_id, server, tool)
    return Pin(*row) if row else None


def _digest(definition: str) -> str:
    return hashlib.sha256(definition.encode()).hexdigest()
