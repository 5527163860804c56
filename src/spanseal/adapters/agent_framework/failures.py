"""Our errors as `MiddlewareFailure`. The framework would turn any other exception into a result for the model."""

from types import TracebackType

from agent_framework import MiddlewareFailure

from spanseal import errors


class Denied(errors.Denied, MiddlewareFailure):
    pass


class PolicyError(errors.PolicyError, MiddlewareFailure):
    pass


class LedgerUnavailable(errors.LedgerUnavailable, MiddlewareFailure):
    pass


class NotRecorded(errors.NotRecorded, MiddlewareFailure):
    pass


def as_failure(error: errors.SpansealError) -> errors.SpansealError:
    if isinstance(error, errors.Denied):
        return Denied(str(error), error.decision_id, error.rule_id)
    if isinstance(error, errors.NotRecorded):
        return NotRecorded(str(error), error.decision_id)
    return PolicyError(str(error)) if isinstance(error, errors.PolicyError) else LedgerUnavailable(str(error))


class _Stopping:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, errors.SpansealError):
            raise as_failure(error).with_traceback(traceback) from None


# Goes around calls into the gate only, never around the application's code.
stopping_the_run = _Stopping()
