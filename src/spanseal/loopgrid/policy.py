"""A policy that LoopGrid Core holds and evaluates."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from spanseal.errors import BadInput, PolicyError
from spanseal.evidence.canonical import clear
from spanseal.evidence.names import checked_name
from spanseal.evidence.payloads import ALLOWED, APPROVAL_REQUIRED
from spanseal.loopgrid.api import CoreUnavailable
from spanseal.loopgrid.link import Link
from spanseal.policy.patterns import Patterns
from spanseal.policy.protocol import Call, Effect, Ruling, Undecided

# Anything else denies. Core lets a tool run under a verdict that it does not know, its own manual_review_required too.
_EFFECTS: dict[str, Effect] = {ALLOWED: "allow", APPROVAL_REQUIRED: "ask"}


@dataclass(frozen=True)
class CorePolicy:
    """Pass it as a bridge's `policy`. The values of the `send` arguments go to Core in the clear, and no others.

    Core rules on the calls of `tools`. Other calls get the effect `default`, and Core is not asked.
    """

    policy_id: str
    _: KW_ONLY
    tools: Sequence[str]
    send: Sequence[str]
    authority: Mapping[str, Any] = field(default_factory=dict)
    default: Effect = "deny"

    def __post_init__(self) -> None:
        checked_name("policy_id", self.policy_id)
        clear("authority", self.authority)
        for name in ("tools", "send"):
            names = getattr(self, name)
            if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
                raise PolicyError(f"CorePolicy's {name} must be a list of strings.")
        if self.default not in ("allow", "ask", "deny"):
            raise PolicyError('CorePolicy\'s default must be "allow", "ask" or "deny".')


class _Evaluation(Struct):
    """Core's answer also repeats the amount, and has an unsalted digest of it. Neither is kept."""

    decision: str
    version: Annotated[str, msgspec.Meta(max_length=48)]
    reason: Annotated[str, msgspec.Meta(pattern=r"\A[a-z_]{1,80}\Z")]
    policy_digest: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class CoreEvaluator:
    remembers = False  # It reads no history and no fact.
    link: Link  # The bridge sets it once its ledger is open.

    def __init__(self, policy: CorePolicy) -> None:
        self._policy = policy
        self._tools = Patterns(policy.tools)
        self._authority = clear("authority", policy.authority)

    async def decide(self, call: Call) -> Ruling:
        policy = self._policy
        if call.tool not in self._tools:
            return Ruling(policy.default, "default", "Core's policy does not cover this tool.", policy.policy_id)
        try:
            action = clear("arguments", {name: call.args[name] for name in policy.send if name in call.args})
        except BadInput:
            return Ruling("deny", "unreadable-arguments", "An argument cannot be sent as JSON.", policy.policy_id)
        try:
            answer = await self.link.evaluate(policy.policy_id, action, self._authority, _Evaluation)
        except CoreUnavailable as error:
            raise Undecided(f"The policy could not be evaluated. {error}") from None
        reason = answer.reason.replace("_", " ").capitalize() + "."
        effect = _EFFECTS.get(answer.decision, "deny")
        return Ruling(effect, answer.reason, reason, policy.policy_id, answer.version, answer.policy_digest)
