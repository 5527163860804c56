"""Every error that spanseal raises. No message holds a prompt, an argument, a result or a tool's error text."""


class SpansealError(Exception):
    """The base of all spanseal errors."""


class Denied(SpansealError):
    """A rule, a limit, a pin or a missing approval stopped the call. Nothing is broken."""

    def __init__(self, reason: str, decision_id: str | None = None, rule_id: str | None = None) -> None:
        super().__init__(reason)
        self.decision_id = decision_id
        self.rule_id = rule_id


class NotYet(Denied):
    """The call lacks its review, or is halted, and can still run later. So the host is told, and not the model."""


class Pending(Denied):
    """The call waits for a person. Make the same call again later: once it is approved, it runs."""


class PolicyError(SpansealError):
    """The policy could not be loaded, or it failed while deciding. The tool did not run."""


class LedgerUnavailable(SpansealError):
    """The ledger or its keys could not be used. The tool did not run."""


class NotAccepted(LedgerUnavailable):
    """The gate service does not know the credential. The tool did not run."""

    def __init__(self, reason: str = "The gate does not accept this credential. It may have been revoked.") -> None:
        super().__init__(reason)


class Busy(LedgerUnavailable):
    """The client is at one of its bounds at the gate service. The tool did not run."""


class NotRecorded(SpansealError):
    """The tool ran, but its result could not be recorded. Do not retry it blindly."""

    def __init__(self, reason: str, decision_id: str | None = None) -> None:
        super().__init__(reason)
        self.decision_id = decision_id


class BadInput(SpansealError, ValueError):
    """A file, id or value cannot be used as given. Nothing was written."""


class Invalid(SpansealError):
    """Evidence does not hold. Each problem is one sentence."""

    def __init__(self, *problems: str) -> None:
        super().__init__(" ".join(problems))
        self.problems = problems
