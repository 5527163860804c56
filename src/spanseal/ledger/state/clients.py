"""The credentials of the gate service. Only a signed decision says what one allows, or ends it."""

import hashlib
import secrets
from typing import Literal

import msgspec
from msgspec import Struct

from spanseal.errors import BadInput, Invalid
from spanseal.evidence.canonical import plain
from spanseal.evidence.commitments import new_seed
from spanseal.evidence.events import Actor, new_id
from spanseal.evidence.payloads import notice
from spanseal.ledger.transaction import Transaction

_ALL = "SELECT decision_id FROM decisions WHERE kind = 'client' ORDER BY seq"
AHEAD = [(_ALL, ())]  # What `in_force` asks.


class Grant(Struct, frozen=True, kw_only=True):
    """`proposed_action` of a decision that adds a client. The lists hold patterns."""

    name: str
    role: Literal["agent", "host"]
    workspace: str = "default"
    subjects: tuple[str, ...] = ("*",)
    agents: tuple[str, ...] = ("*",)
    claims: tuple[str, ...] = ()
    audiences: tuple[str, ...] = ()
    observe: bool = False
    sha256: str = ""  # Of the credential, which is too long to guess.


def digest(credential: str) -> str:
    return hashlib.sha256(credential.encode("utf-8", "surrogatepass")).hexdigest()


def add(tx: Transaction, grant: Grant, credential: str, actor: Actor) -> str:
    """Returns the decision's id."""
    if any(each.name == grant.name for each in in_force(tx).values()):
        raise BadInput(f"There is a client named {grant.name} already. Revoke it first, or choose another name.")
    action = plain(msgspec.to_builtins(msgspec.structs.replace(grant, sha256=digest(credential))))
    return _sign(tx, grant, action, actor)


def new_credential() -> str:
    return f"spanseal_{secrets.token_hex(32)}"


def revoke(tx: Transaction, name: str, actor: Actor) -> str:
    for decision_id, grant in in_force(tx).items():
        if grant.name == name:
            return _sign(tx, grant, {"name": name, "revokes": decision_id}, actor)
    raise BadInput(f"No client is named {name}. `spanseal clients list` shows them.")


def in_force(tx: Transaction) -> dict[str, Grant]:
    """By the id of the decision that added each."""
    if "clients" not in tx.remembered:
        tx.remembered["clients"] = _signed(tx, [decision_id for (decision_id,) in tx.database.run(_ALL)])
    grants: dict[str, Grant] = tx.remembered["clients"]
    return grants


def _signed(tx: Transaction, decision_ids: list[str]) -> dict[str, Grant]:
    grants: dict[str, Grant] = {}
    for decision_id in decision_ids:
        decision = tx.decision(decision_id)
        if decision.header.kind != "client":
            raise Invalid(f"The index of {decision_id} was altered.")
        if "revokes" not in decision.action:
            grants[decision_id] = msgspec.convert(decision.action, Grant)
    revoked = {tx.decision(decision_id).action.get("revokes") for decision_id in decision_ids}
    return {decision_id: grant for decision_id, grant in grants.items() if decision_id not in revoked}


def _sign(tx: Transaction, grant: Grant, action: dict[str, object], actor: Actor) -> str:
    """Only the command line does this, so no call shares its commit."""
    tx.create(decision_id := new_id("dec"), grant.workspace, notice("client", actor, action), new_seed())
    tx.remembered.pop("clients", None)
    return decision_id
