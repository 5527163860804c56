"""Agent Framework's own defence against injection, which hides results and hands the model references to them.

It fills those in only after all middleware has run. So beside it, the gate judges a call when it reaches the tool.
A handoff never does, and has no arguments, so it is judged at once.
"""

import sys
from typing import Any

from agent_framework import Content, FunctionInvocationContext

from spanseal.adapters.agent_framework import internals

_MODULE = "agent_framework.security"  # It is large, and whoever uses it has imported it.
_HARMLESS = ("trusted", "public")


def set_up_on(agent: object) -> Any:
    """The agent's `SecureAgentConfig` or label tracker, or None."""
    if (security := sys.modules.get(_MODULE)) is None:
        return None
    parts = (*(getattr(agent, "context_providers", None) or ()), *(getattr(agent, "middleware", None) or ()))
    kinds = security.SecureAgentConfig, security.LabelTrackingFunctionMiddleware
    return next((part for part in parts if isinstance(part, kinds)), None)


def labels(context: FunctionInvocationContext, fides: object = None) -> tuple[str, ...] | None:
    """Those that restrict the call, hidden values and all. Until FIDES has seen it, only `fides` can tell any."""
    if (label := context.metadata.get("effective_invocation_label")) is None:
        if fides is None:
            return None
        label = internals.label_so_far(fides, context)
    return tuple(each.value for each in (label.integrity, label.confidentiality) if each.value not in _HARMLESS)


def has_blocked(context: FunctionInvocationContext) -> bool:
    return isinstance(context.result, dict) and {"error", "context_label"} <= context.result.keys()


def has_asked(context: FunctionInvocationContext) -> bool:
    return isinstance(context.result, Content) and "policy_violation" in context.result.additional_properties
