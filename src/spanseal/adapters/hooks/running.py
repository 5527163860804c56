"""`spanseal hook run`: one event in, one answer out. Whatever goes wrong is a denial, within the deadline."""

import json
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from spanseal.adapters.hooks import link
from spanseal.adapters.hooks.agents import AGENTS, DEADLINE_SECONDS
from spanseal.adapters.hooks.events import Event
from spanseal.errors import BadInput, Denied, SpansealError

MAX_EVENT_BYTES = 64_000_000


class Answer(NamedTuple):
    status: int = 0  # Each agent takes 2, with text on standard error, for a denial. Any other failure may be ignored.
    output: str = ""
    error: str = ""


def run(agent: str, config: str | None) -> int:
    """Prints the answer, and returns the exit status."""
    answered = answer(agent, config, lambda: sys.stdin.buffer.read(MAX_EVENT_BYTES + 1))
    print(answered.output, end="", flush=True)
    print(answered.error, end="", flush=True, file=sys.stderr)
    return answered.status


def answer(agent: str, config: str | None, read: Callable[[], bytes], seconds: float = DEADLINE_SECONDS) -> Answer:
    """The work has a thread of its own, since a name server or a disk can hang where no time-out reaches."""
    answers, has_run = list[Answer](), False

    def failure(cause: str) -> Answer:
        outcome = "The tool ran, so do not repeat it. Its result is not recorded" if has_run else "The call is denied"
        return Answer(2, error=f"{outcome}, because the spanseal hook failed. {cause}\n")

    def work() -> None:
        nonlocal has_run
        try:
            fields = _parsed(read())
            has_run = isinstance(fields, dict) and fields.get("hook_event_name") in AGENTS[agent].after
            event = Event(AGENTS[agent], Path(config or link.default_path(agent)).absolute(), fields)
            if has_run:
                event.finish()
            else:
                event.authorize()
            answers.append(Answer())
        except BaseException as error:
            if isinstance(error, Denied) and not has_run:
                answers.append(Answer(0, json.dumps(AGENTS[agent].denial(str(error)))))
            else:  # The text of an error that is not ours could quote the arguments.
                answers.append(failure(str(error) if isinstance(error, SpansealError) else f"{type(error).__name__}."))

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    worker.join(seconds)
    return answers[0] if answers else failure(f"It had no answer within {seconds:g} seconds.")


def _parsed(text: bytes) -> object:
    if len(text) > MAX_EVENT_BYTES:
        raise BadInput(f"The event is larger than the limit of {MAX_EVENT_BYTES:,} bytes.")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise BadInput("The event is not JSON, or is nested too deeply.") from None
