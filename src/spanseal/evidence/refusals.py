"""Every reason for which spanseal refuses a call, a review or a model call. No other file makes a `Refusal`.

The code and the reason are signed, and the reason is what the model or the caller is told. It never quotes a value.
`gate/admit.py` has the order in which a call is checked.
"""

from msgspec import Struct

from spanseal.errors import BadInput, Denied, LedgerUnavailable, NotYet, PolicyError, SpansealError
from spanseal.evidence.canonical import label
from spanseal.evidence.events import Draft
from spanseal.evidence.payloads import Trace, incident
from spanseal.evidence.times import in_utc


class Refusal(Struct, frozen=True):
    code: str
    reason: str
    rule_id: str | None = None  # The rule, limit or setting behind it.

    def error(self, what: str, decision_id: str | None, *, not_yet: bool = False) -> SpansealError:
        if self.code == POLICY_FAILED:
            return PolicyError(f"{self.reason} {what} did not run.")
        if self.code == NOT_ACKNOWLEDGED:
            return LedgerUnavailable(f"{what} did not run, as Core has not acknowledged it. {self.reason}")
        by = f" by {self.rule_id}" if self.rule_id else ""
        return (NotYet if not_yet else Denied)(f"{what} was denied{by}: {self.reason}", decision_id, self.rule_id)

    def incident(self, trace: Trace, **fields: object) -> Draft:
        """With a `status` among `fields`, it ends the call."""
        return incident(trace, self.code, self.reason, rule_id=self.rule_id, **fields)


# An operator stopped it.

HALTED = "halted"


def halted(halt_id: str, reason: str) -> Refusal:
    return Refusal(HALTED, f"An operator has halted such calls ({halt_id}). {reason}", "halt")


# It reaches for the gate itself.

OWN_FILES = Refusal(
    "policy",
    "No tool may use the gate's ledger, keys, policy or hook settings, or run the `spanseal` command.",
    "own-files",
)

# The client's credential does not allow it.

CREDENTIAL = "credential"


def beyond_credential(what: str) -> Refusal:
    return Refusal(CREDENTIAL, f"The client's credential does not allow {what}.", CREDENTIAL)


def token_refused(cause: str) -> Refusal:
    return Refusal(CREDENTIAL, cause, "subject-identity")


# The policy could not be asked.

NO_POLICY = Refusal("policy", "The bridge has no policy, so the call must be inside a `decision_context`.", "no-policy")
MODEL_WITHOUT_POLICY = Refusal("no_policy", NO_POLICY.reason, NO_POLICY.rule_id)
POLICY_FAILED = "policy_failed"


def policy_failed(cause: str) -> Refusal:
    return Refusal(POLICY_FAILED, cause, "policy-error")


def unreadable(flaw: str) -> Refusal:
    """The arguments are not JSON, are too deep or too large, or do not fit the tool's parameters."""
    return Refusal("policy", flaw, "unreadable-arguments")


NOT_A_NUMBER = Refusal("policy", "An argument is NaN or infinite.", "not-a-number")
NOT_WARRANTABLE = Refusal(
    "policy",
    "The call needs a warrant, which binds only what any JSON reader gets exactly. Give as text any integer beyond "
    "2^53, number with over 15 digits, or bytes, and leave out half a surrogate pair.",
    "warrant",
)
NO_RUN = Refusal(
    "policy",
    "The policy needs `history`, marks or facts for this tool, and the call is outside any run. Make it inside "
    "`bridge.run()`. To carry a run to a thread, use `pool.submit(contextvars.copy_context().run, function)`.",
    "no-run",
)
UNSETTLED = Refusal("unsettled", "What the policy reads kept changing while the call was judged. Try it again.")

# The policy says no.


def by_policy(rule_id: str, reason: str) -> Refusal:
    """A deny rule matched, no rule allowed the call, or a rule or limit for its tool could not be evaluated."""
    return Refusal("policy", reason or "The policy denies this call.", rule_id)


PINS = "pins"
BY_FIDES = Refusal("policy", "Agent Framework's FIDES blocked the call.", "fides")


def withheld(rule_id: str, reason: str) -> Refusal:
    """The tool ran, and a rule on results keeps what it returned from the model."""
    return Refusal("withheld", f"Its result is withheld by {rule_id}. {reason}".strip(), rule_id)


def not_pinned(server: str, changed: bool) -> Refusal:
    state = "has changed since it was accepted" if changed else "is new"
    return Refusal("pin", f"This tool of {server} {state}. A person must run `spanseal pins accept`.", PINS)


def limit_reached(limit_id: str, reason: str, frees_at: str | None = None) -> Refusal:
    frees = f" There is room again at {in_utc(frees_at)}." if frees_at else ""
    return Refusal("limit", (reason or f"The limit {limit_id} has been reached.") + frees, limit_id)


def limit_lacks(limit_id: str, owner: str) -> Refusal:
    return Refusal("limit", f"The limit {limit_id} needs a {owner}, and there is none.", limit_id)


def unpriced(limit_id: str, model: str | None) -> Refusal:
    return Refusal("limit", f"The policy has no price for the model {model or '(unnamed)'}.", limit_id)


HOSTED_TOOL = Refusal(
    "hosted_tool",
    "The run offers a tool that the provider or the application runs itself, where no gate can see it.",
    "hosted_tools",
)

# It is not the call that was approved, or that the host decided on.

OTHER_CALL = Refusal("call_changed", "The tool or its arguments differ from those in the decision.")
OTHER_SUBJECT = Refusal("subject_changed", "The decision was made for another subject.")
OTHER_AGENT = Refusal("agent_changed", "The approval was asked for by another agent.")
OTHER_SCHEMA = Refusal("tool_changed", "The tool's parameters differ from those of the tool that was approved.")

# That decision gives it no authority.

NO_VERDICT = Refusal("no_verdict", "The decision has no verdict. Record one with `record_policy`.")
USED_UP = Refusal("already_used", "The decision has been used up. A retry needs a new one.")
EXPIRED = Refusal("expired", "The approval has expired.")
DATED_AHEAD = Refusal("dated_ahead", "The approval is dated far ahead of this clock, so its age cannot be told.")
ERASED = Refusal("erased", "The values that the call was judged on were erased.")
RESTORED = Refusal("restored", "The ledger was restored since, so the decision may have been used already. Ask anew.")
VOID = Refusal("void", "An earlier attempt was refused, which ended the decision.")
REVOKED = "revoked"
WITHDRAWN = Refusal("withdrawn", "The host rejected the approved call.")
SUPERSEDED = Refusal("superseded", "The application approved the call itself, so it has a decision of its own.")
NOT_REVIEWED = Refusal(
    "not_reviewed",
    "No review is recorded. Answer with `await bridge.review(request, approved=..., reviewer=...)`, "
    "`bridge.record_human_review(...)` or `spanseal approvals approve`, then resume.",
)


def rejected(reason: str, where: str = "") -> Refusal:
    return Refusal("rejected", f"A person rejected the call{where}. {reason}".strip())


def revoked(reason: str) -> Refusal:
    return Refusal(REVOKED, f"A person revoked the approval. {reason}".strip())


def never_asked(rule_id: str) -> Refusal:
    reason = "The bridge's policy asks for an approval, and the host's decision has none."
    return Refusal("approval_missing", reason, rule_id)


# A review, or an approval that is about to be used, does not meet the terms.

OWN_CALL = Refusal("own_call", "Nobody can approve their own call.")
NOT_A_REVIEWER = Refusal("not_a_reviewer", "The rule does not list this reviewer.")
CONDITION_UNMET = Refusal("not_a_reviewer", "The reviewer's token does not meet the rule's `reviewer_when`.")


def not_verified(issuer: str) -> Refusal:
    return Refusal("not_verified", f"The rule needs a reviewer with a token from {issuer}.")


UNFIT_REVIEW = "unfit_review"


def unfit_review(where: str, objection: Refusal) -> Refusal:
    """Another service has recorded that answer for good, and takes no second one."""
    reason = f"The answer given in {where} cannot be accepted or replaced. {objection.reason} The call must ask anew."
    return Refusal(UNFIT_REVIEW, reason)


def too_few(missing: int) -> Refusal:
    people = "one more person" if missing == 1 else f"{missing} more people"
    return Refusal("too_few_approvals", f"The call needs the approval of {people}.")


# It waited in place, and got no approval.

NOBODY_TO_ASK = Refusal(
    "nobody_to_ask",
    "The call needs a person's approval, and the application has no way to ask: it sets no `ask_timeout`.",
)
CANNOT_PAUSE = Refusal("nobody_to_ask", "The tool always needs approval, and its agent cannot pause inside a tool.")
TOO_LATE = Refusal("expired", "Nobody approved the call in time.")
ABANDONED = Refusal("withdrawn", "The call stopped waiting for its approval.")


def ask_failed(cause: str) -> Refusal:
    return Refusal("ask_failed", f"Asking for an approval failed. {cause}")


def review_refused(denial: Denied) -> Refusal:
    return Refusal("review_refused", str(denial))


# It was admitted, and then stopped before the tool started.

CHANGED_SINCE = Refusal("call_changed", "The arguments were changed after they were authorized.")
PERMIT_SPENT = Refusal("already_used", "The call was authorized to run once, and cannot run again.")
NOT_RUN = Refusal("not_run", "The call was authorized, but something else answered it or it was cancelled first.")
CANCELLED = Refusal("not_run", "The run was cancelled first.")
UNCONFIRMED = Refusal("not_run", "The ledger did not confirm the decision, so the tool was not run.")
NOT_ACKNOWLEDGED = "not_acknowledged"


def not_acknowledged(cause: str) -> Refusal:
    """The service that keeps a second copy of the evidence has not taken it."""
    return Refusal(NOT_ACKNOWLEDGED, cause)


WITHHELD = Refusal("withheld", "Its result is withheld, because it holds one of the gate's own secrets.", "own-files")


def told_by_client(told: Refusal) -> Refusal:
    """Only the client sees these happen. Their codes give no authority, and end no more than a wait."""
    waits = ("expired", "nobody_to_ask", "withdrawn", "ask_failed", "review_refused", "too_few_approvals")
    if told not in (WITHHELD, PERMIT_SPENT) and (told.code not in waits or told.rule_id):
        raise BadInput("A client cannot record that refusal.")
    return Refusal(told.code, label(told.reason), told.rule_id)


def archived(file: str) -> Refusal:
    return Refusal("archived", f"Its approval is over, and was moved to the archive {file}.")
