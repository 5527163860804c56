"""What a credential lets its client say. Every message passes here before the gate gets it.

Which decisions a client may add to is checked with the ledger at hand, by `Session.own`.
"""

from typing import Any

from msgspec.structs import replace

from spanseal.client.scope import checked_claims
from spanseal.errors import BadInput
from spanseal.evidence import refusals
from spanseal.evidence.names import UNKNOWN_AGENT, checked_name
from spanseal.evidence.refusals import Refusal
from spanseal.ledger.state.clients import Grant
from spanseal.policy.patterns import Patterns, is_wild
from spanseal.protocol import messages as m

# A kind of message that is in neither list is refused, so a new one has to be thought about.
FOR_ANY_ROLE = frozenset({
    m.Authorize, m.Finish, m.NeverStarted, m.GiveUp, m.Note, m.Offered, m.RanUngoverned, m.UngovernedEnded,
    m.RunBegan, m.BeginRun, m.CheckModelCall, m.ModelReplied, m.ReplyBrokeOff, m.TimePassed, m.RunEnded,
    m.FindAsked, m.CheckResuming, m.ShowRejection, m.GetApproval, m.GetDecision, m.ExportEvidence,
    m.CheckHealth, m.Flush, m.Identify, m.Screen, m.UserSaid, m.CheckHalts,
})  # fmt: skip
FOR_HOSTS = frozenset({
    m.ListApprovals, m.Review, m.Revoke, m.StartDecision, m.RecordPolicy, m.EnterDecision, m.RecordOutcome,
})  # fmt: skip
ABOUT_A_DECISION = (m.GetApproval, m.GetDecision, m.ExportEvidence, m.Review)


class Bounds:
    def __init__(self, grant: Grant) -> None:
        self.grant = grant
        self._allowed = FOR_ANY_ROLE | FOR_HOSTS if grant.role == "host" else FOR_ANY_ROLE
        self._names = {"subject": Patterns(grant.subjects), "agent": Patterns(grant.agents)}
        self._claims = Patterns(grant.claims)

    def apply(self, message: Any) -> tuple[Any, Refusal | None]:
        """The message with its defaults, and why it is refused. What the client may not say is taken out of it."""
        kind = type(message)
        if kind not in self._allowed or (kind is m.Authorize and message.under and self.grant.role != "host"):
            asked = "a host's decisions" if kind is m.Authorize else f"{kind.__name__}, which is for the role `host`"
            raise refusals.beyond_credential(asked).error("The request", None)
        if kind is m.BeginRun:
            run, refusal = self.apply(message.run)
            return replace(message, run=run), refusal
        said, refusal = dict[str, Any](), None
        for field in self._names.keys() & message.__struct_fields__:
            given = message.agent.get("id") if (kind, field) == (m.StartDecision, "agent") else getattr(message, field)
            name, allowed = self._name(field, given, is_a_call=kind in (m.Authorize, m.StartDecision))
            refusal = refusal or (
                None if allowed else refusals.beyond_credential(f"that {field}" if name else f"a call with no {field}")
            )
            if (kind, field) != (m.StartDecision, "agent"):
                said[field] = name if allowed else None
        if kind is m.Offered and any(type(tool.schema.value) is not dict for tool in message.tools):
            raise BadInput("A tool's schema must be an object.")
        if kind is m.Authorize:
            claims = message.claims.value if message.claims else {}
            if type(claims) is not dict or type(message.tool.schema.value) is not dict:
                raise BadInput("claims and tool.schema must be objects.")
            if claims and not message.token:
                checked_claims(claims)
            # A token's claims are its issuer's word, and have taken the place of any that the client gave.
            if not message.token and not all(name in self._claims for name in claims):
                refusal = refusal or refusals.beyond_credential("one of those claims")
            if refusal:  # It is recorded as a new call, and touches no earlier one.
                said |= {"claims": None, "resumed": False, "under": None}
        return replace(message, **said) if said else message, refusal

    def check_access(self, request: Any, is_own: bool) -> Refusal | None:
        """For a request that is `ABOUT_A_DECISION`. One that `is_own` is one that this client could run."""
        if self.grant.role != "host" and not is_own:
            return refusals.beyond_credential("reading another client's decision")
        if (
            isinstance(request, m.Review)
            and request.approved
            and is_own
            and not isinstance(request.reviewer, m.OidcToken)
        ):
            return refusals.beyond_credential("approving its own call, except with the reviewer's token")
        return None

    def _name(self, field: str, given: object, *, is_a_call: bool) -> tuple[str | None, bool]:
        """A call that names nobody could be anybody's, so only a credential for anybody allows it."""
        patterns = self._names[field]
        if given is None or (field, given) == ("agent", UNKNOWN_AGENT):
            if len(patterns.texts) == 1 and not is_wild(patterns.texts[0]):
                return patterns.texts[0], True
            return None, "*" in patterns.texts or not is_a_call
        return (name := checked_name(field, given)), name in patterns
