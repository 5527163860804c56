"""Pins: a tool may be called only as it was described when a person accepted it."""

import json
from typing import Any, Literal

from msgspec.structs import replace

from spanseal.errors import BadInput
from spanseal.evidence.canonical import label
from spanseal.evidence.commitments import new_seed
from spanseal.evidence.events import CREATED, Actor, Draft, new_id
from spanseal.evidence.payloads import FORMAT_VERSION, Header, opening_payload
from spanseal.gate.admit import LOCAL_SERVER
from spanseal.ledger.state import pins
from spanseal.ledger.state.pins import Pin
from spanseal.ledger.transaction import Transaction
from spanseal.policy.protocol import PolicySettings
from spanseal.protocol.messages import Definition


def pin_of(tool: Definition) -> Pin:
    described = {"name": tool.name, "description": tool.description, "schema": tool.schema.value}
    text = pins.definition(described if tool.extras is None else described | {"extras": tool.extras.value})
    return Pin(label(tool.server or LOCAL_SERVER), label(tool.name), text)


def applies(settings: PolicySettings, tool: Definition) -> bool:
    return settings.pins == "all" or (settings.pins == "mcp" and tool.server is not None)


def check(tx: Transaction, workspace_id: str, tool: Definition) -> Literal["accepted", "changed", "new"]:
    """Notes a definition that is not accepted, for a person to review."""
    seen = pin_of(tool)
    stored = pins.stored(tx, workspace_id, seen.server, seen.tool)
    if stored and stored.accepted and stored.decision_id:
        acceptance = tx.decision(stored.decision_id)  # The signed event counts, not the table.
        signed = (acceptance.header.kind, acceptance.opening.workspace_id, acceptance.action.get("server"))
        digest, accepted = acceptance.action.get("digest"), stored.accepted
        is_signed = digest in [pins.digest(view) for view in (accepted, *pins.views(accepted))]
        is_same = replace(stored, seen=seen.seen).state == "accepted"
        if signed == ("pin", workspace_id, seen.server) and is_signed and is_same:
            if tool.extras is not None and _shows_more(tool.extras.value, json.loads(accepted).get("extras")):
                with_extras = replace(seen, seen=pins.definition(json.loads(accepted) | {"extras": tool.extras.value}))
                pins.mark_accepted(tx, workspace_id, with_extras, stored.decision_id)
            return "accepted"
    pins.note(tx, workspace_id, [seen])
    return "changed" if stored and stored.decision_id else "new"


def _shows_more(extras: Any, accepted: Any) -> bool:
    """What an adapter sees first after the acceptance must not change from then on."""
    return accepted is None or ("title" in extras and "title" not in accepted)


def accept(tx: Transaction, workspace_id: str, shown: Pin, reviewer: str) -> str:
    """Signs the acceptance of the definition that the reviewer was shown. Returns its decision id."""
    stored = pins.stored(tx, workspace_id, shown.server, shown.tool)
    if stored is None or stored.seen != shown.seen:
        raise BadInput(f"{shown.tool} of {shown.server} changed again while you were looking. Review it anew.")
    replaces = tx.decision(stored.decision_id).action.get("digest") if stored.decision_id else None
    payload = opening_payload(
        Header(FORMAT_VERSION, "pin"),
        "pin_acceptance",
        agent={"id": "spanseal"},
        context={"reviewer": reviewer, "assurance": "asserted"},
        action={"server": shown.server, "tool": shown.tool, "digest": shown.digest, "replaces": replaces},
    )
    decision_id = new_id("dec")
    tx.create(decision_id, workspace_id, Draft(CREATED, Actor("human", reviewer), payload), new_seed())
    pins.mark_accepted(tx, workspace_id, shown, decision_id)
    return decision_id
