"""Whether a bridge could authorize a call now."""

from dataclasses import dataclass

from spanseal.errors import BadInput, SpansealError
from spanseal.gate.recorder import Recorder
from spanseal.ledger.state import halts

_MAX_TIMEOUT_SECONDS = 3600


@dataclass(frozen=True, slots=True)
class Health:
    """True as a condition if it is `ok`. docs/monitoring.md explains the fields."""

    ok: bool
    problems: tuple[str, ...]
    warnings: tuple[str, ...]
    queued: int

    def __bool__(self) -> bool:
        return self.ok


def check_health(recorder: Recorder, timeout: float) -> Health:
    """It tries a synced write each time. Going by the last call would keep a worker that gets no calls out for good."""
    if not isinstance(timeout, int | float) or not 0 < timeout <= _MAX_TIMEOUT_SECONDS:
        raise BadInput(f"timeout must be a number of seconds above 0, up to {_MAX_TIMEOUT_SECONDS:,}.")
    queued, problems = recorder.writer.queued, tuple[str, ...]()
    try:
        recorder.writer.submit_from_thread(halts.in_force).result(timeout)  # Each call reads the halts too.
    except TimeoutError:
        problems = (f"The ledger took no write within {timeout:g} seconds. It may be locked, or far behind.",)
    except SpansealError as error:
        problems = (str(error),)
    return Health(not problems, problems, tuple(recorder.policies.errors), queued)
