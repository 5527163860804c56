"""The policy files in force. Each change is a signed decision, and each text is stored once, in the clear."""

import hashlib
from typing import NamedTuple

from spanseal.errors import Invalid
from spanseal.evidence.commitments import new_seed
from spanseal.evidence.events import new_id
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import SPANSEAL, notice
from spanseal.ledger.records import Records
from spanseal.ledger.transaction import Transaction


class InForce(NamedTuple):
    workspace_id: str
    name: str  # The policy's id, with a number after it where a bridge has several of that id.
    sha256: str
    decision_id: str


class Change(NamedTuple):
    """What a decision of the kind `policy` says."""

    workspace_id: str
    name: str
    version: str
    sha256: str
    since: str
    decision_id: str
    was: str | None  # The name that went out of force, if a reload changed the policy's id.

    @classmethod
    def of(cls, decision: Decision) -> "Change":
        opening, action = decision.opening, decision.action
        if decision.header.kind != "policy":
            raise Invalid(f"{decision.decision_id} is listed as a change of policy, and is none.")
        about = (str(action.get(key)) for key in ("policy", "version", "policy_sha256"))
        return cls._make((opening.workspace_id, *about, opening.occurred_at, decision.decision_id, action.get("was")))


def announce(
    tx: Transaction, workspace_id: str, name: str, policy_id: str, version: str, source: bytes, was: str | None = None
) -> None:
    """Signs nothing if this very text is already in force, as when a second worker starts.

    `was` is the name that the file had until it was reloaded, if that is no longer in use.
    """
    sha256, row = hashlib.sha256(source).hexdigest(), "FROM policies WHERE workspace_id = ? AND name = ?"
    renamed = tx.database.one(f"DELETE {row} RETURNING sha256", workspace_id, was) if was else None
    before = renamed or tx.database.one(f"SELECT sha256 {row}", workspace_id, name)
    if before == (sha256,) and not renamed:
        return
    action = {"policy": name, "policy_id": policy_id, "version": version, "policy_sha256": sha256}
    action |= {"was": was} if was and renamed else {}
    decision_id, draft = new_id("dec"), notice("policy", SPANSEAL, action | {"replaces": before[0] if before else None})
    tx.create(decision_id, workspace_id, draft, new_seed())
    tx.database.run("INSERT INTO policy_texts VALUES (?, ?) ON CONFLICT DO NOTHING", sha256, source)
    tx.database.run(
        "INSERT INTO policies VALUES (?, ?, ?, ?) "
        "ON CONFLICT (workspace_id, name) DO UPDATE SET sha256 = excluded.sha256, decision_id = excluded.decision_id",
        *(workspace_id, name, sha256, decision_id),
    )


def in_force(records: Records) -> list[InForce]:
    query = "SELECT workspace_id, name, sha256, decision_id FROM policies ORDER BY workspace_id, name"
    return [InForce(*row) for row in records.database.run(query)] if records.version > 1 else []


def text(records: Records, sha256: str) -> bytes | None:
    """None for a policy that was in force only before version 2 of the ledger."""
    row = records.version > 1 and records.database.one("SELECT source FROM policy_texts WHERE sha256 = ?", sha256)
    if row and (not isinstance(row[0], bytes) or hashlib.sha256(row[0]).hexdigest() != sha256):
        raise Invalid(f"The stored text of the policy {sha256[:16]} was altered.")
    return row[0] if row else None
