"""What a host asks beside its agents' calls: approvals for its own screens, and decisions of its own."""

from collections.abc import Mapping
from typing import Any

from spanseal.client.client import Client
from spanseal.context import blocking, current_trace
from spanseal.errors import BadInput
from spanseal.evidence.canonical import Value, clear, plain
from spanseal.evidence.names import checked_name
from spanseal.protocol import messages
from spanseal.protocol.messages import Approval, OidcToken, StartDecision


class Approvals:
    """`bridge.approvals`: the calls of the bridge's workspace that asked."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def pending(self, *, reviewer: str | OidcToken | None = None) -> list[Approval]:
        """The calls that wait, soonest to expire first: all of them, or those that `reviewer` may answer."""
        return blocking(self._client.gate.ask(messages.ListApprovals(reviewer=reviewer)))

    def get(self, decision_id: str) -> Approval:
        return blocking(self._client.gate.ask(messages.GetApproval(decision_id=decision_id, with_arguments=True)))

    async def wait(self, decision_id: str) -> Approval:
        """Returns once the call no longer waits: it has enough approvals, was rejected or has expired."""
        return await self._client.gate.ask(messages.GetApproval(decision_id=decision_id, until="answered"))

    def revoke(self, decision_id: str, *, reviewer: str | OidcToken | None = None, reason: str = "") -> Approval:
        """Takes back an approval that has not been used. Whoever could reject the call can, and so can the host."""
        request = messages.Revoke(decision_id=decision_id, reviewer=reviewer, reason=reason, trace=current_trace())
        return blocking(self._client.gate.ask(request))


def declaration(
    proposed_action: Mapping[str, Any], policy: Mapping[str, Any] | None, parts: Mapping[str, object], **rest: Any
) -> StartDecision:
    """`parts` are the mappings that the host wants recorded in the clear. The gate checks what they hold."""
    for name, part in {**parts, "proposed_action": proposed_action}.items():
        if not isinstance(part, Mapping):
            raise BadInput(f"{name} is required, as a mapping.")
    if not proposed_action:
        raise BadInput("proposed_action is required.")
    action = dict(proposed_action)
    checked_name("proposed_action.tool", action.get("tool"))
    if not isinstance(arguments := action.pop("arguments", None), Mapping):
        raise BadInput("proposed_action.arguments must be a mapping, even if it is empty.")
    return StartDecision(
        action=clear("proposed_action", action),
        arguments=Value(plain(arguments)),
        policy=None if policy is None else clear("policy", policy),
        **{name: clear(name, part) for name, part in parts.items()},  # type: ignore[arg-type]
        **rest,
    )
