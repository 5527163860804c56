"""Authorize an AI agent's tool calls and keep signed, digest-only evidence under its trace ids."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spanseal.errors import Denied, LedgerUnavailable, NotRecorded, Pending, PolicyError, SpansealError

if TYPE_CHECKING:
    from spanseal.bridge import Bridge
    from spanseal.evidence.signing import P256Signer, Signer
    from spanseal.evidence.warrants import check_warrant
    from spanseal.loopgrid.policy import CorePolicy
    from spanseal.policy.protocol import Call, Policy, Ruling
    from spanseal.protocol.messages import OidcToken
    from spanseal.tracing.providers import join_providers
    from spanseal.tracing.scrubbing import scrubbed

__all__ = [
    "Bridge",
    "Call",
    "CorePolicy",
    "Denied",
    "LedgerUnavailable",
    "NotRecorded",
    "OidcToken",
    "P256Signer",
    "Pending",
    "Policy",
    "PolicyError",
    "Ruling",
    "Signer",
    "SpansealError",
    "check_warrant",
    "join_providers",
    "scrubbed",
]

# Loaded on first use, so that verifying evidence does not import an agent framework.
_HOMES = {
    "Bridge": "bridge",
    "Call": "policy.protocol",
    "CorePolicy": "loopgrid.policy",
    "OidcToken": "protocol.messages",
    "P256Signer": "evidence.signing",
    "Policy": "policy.protocol",
    "Ruling": "policy.protocol",
    "Signer": "evidence.signing",
    "check_warrant": "evidence.warrants",
    "join_providers": "tracing.providers",
    "scrubbed": "tracing.scrubbing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'spanseal' has no attribute {name!r}")
    return getattr(import_module(f"spanseal.{_HOMES[name]}"), name)
