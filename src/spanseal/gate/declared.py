"""Compares a call's arguments with those that a host declared before it knew the tool's defaults."""

from collections.abc import Mapping
from typing import Any

from spanseal.evidence.canonical import encode, plain
from spanseal.evidence.commitments import Salts
from spanseal.evidence.lifecycle import Decision
from spanseal.gate.defaults import with_defaults
from spanseal.gate.proposal import Proposal
from spanseal.ledger.state import approvals
from spanseal.ledger.transaction import Transaction


def name_commitment(salts: Salts, name: str) -> str:
    return salts.commit("declared", "name", encode(name))[:32]


def is_declared(tx: Transaction, decision: Decision, proposal: Proposal, filled: Mapping[str, Any]) -> bool:
    """Whether they are the declared ones, give or take defaults on either side. `filled` has the defaults."""
    salts = tx.salts(decision.decision_id)
    declared = [name for name in filled if name_commitment(salts, name) in decision.header.declared]
    defaults = with_defaults(proposal.tool, {})
    if any(name not in defaults or encode(filled[name]) != encode(defaults[name]) for name in filled.keys() - declared):
        return False
    as_given = {**filled, **plain(proposal.arguments)}
    return any(
        approvals.are_committed(tx, decision, encode({name: arguments[name] for name in declared}))
        for arguments in (filled, as_given)
    )
