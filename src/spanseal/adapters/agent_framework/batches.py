"""Keeps a reply's calls together when a rule pauses the run in the middle of them.

The framework pauses before a batch or not at all. After our pause, the results of the calls that did run are in the
agent's reply, but never reach a provider that holds the history, nor a history that is saved at each model call. So
they wait in the session, and join the next model call. Such a history also lacks our request, by which the framework
would know to keep a waiting call from the model.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

from agent_framework import AgentResponseUpdate, AgentSession, ChatContext, Content, Message

from spanseal.adapters.agent_framework import internals
from spanseal.adapters.agent_framework.marks import is_for_a_person

_KEY = "spanseal.paused_batch"  # Holds the ids of the calls that are `waiting`, and the `results` not yet sent.


class Batch:
    """Reads a run's output, and saves its last batch if that is paused."""

    def __init__(self, session: AgentSession | None) -> None:
        self._state = session.state if session else {}
        self._results: list[Content] = []
        self._paused = False
        if session and _KEY in session.state:
            internals.await_all_answers(session, is_for_a_person)

    def read(self, message: Message | AgentResponseUpdate) -> None:
        for item in message.contents:
            if item.type == "function_call":
                self._results, self._paused = [], False
            elif item.type == "function_result" and message.role == "tool":
                self._results.append(item)
            elif item.function_call and is_for_a_person(item):
                saved = self._state.setdefault(_KEY, {"waiting": [], "results": []})
                saved["waiting"] = list(dict.fromkeys([*saved["waiting"], item.function_call.call_id]))
                self._paused = True
        if self._paused and self._results and _KEY in self._state:
            self._state[_KEY]["results"] += [result.to_dict() for result in self._results]
            self._results = []


def mend_prompt(context: ChatContext) -> Callable[[], None] | None:
    """Adds the results that the prompt lacks, and hides calls that still wait. Call what it returns once it is sent."""
    state = context.session.state if context.session else {}
    if not (saved := state.get(_KEY)):
        return None
    messages = list(context.messages)
    unanswered, answered = _positions(messages)
    resumed = [answered[call_id] for call_id in saved["waiting"] if call_id in answered]
    lacking = [Content.from_dict(result) for result in saved["results"] if result["call_id"] not in answered]
    after_calls = [unanswered[result.call_id] + 1 for result in lacking if result.call_id in unanswered]
    for call_id in unanswered.keys() & saved["waiting"]:
        messages[unanswered[call_id]] = _without_call(messages[unanswered[call_id]], call_id)
    if lacking and (resumed or after_calls):
        messages.insert(min(resumed or after_calls), Message("tool", lacking))
    context.messages = [message for message in messages if message.contents]

    def sent() -> None:
        left: dict[str, Any] = {
            "waiting": [call_id for call_id in saved["waiting"] if call_id not in answered],
            "results": [] if resumed or after_calls or not lacking else saved["results"],
        }
        state[_KEY] = left
        if not left["waiting"]:
            del state[_KEY]

    return sent


def reunite(context: ChatContext) -> None:
    """Moves each call that was answered after later turns down to its result. Most providers take nothing between.

    The Responses API, whose clients store by default, does, and wants a call to stay beside its reasoning.
    """
    if getattr(context.client, "STORES_BY_DEFAULT", False):
        return
    messages = list(context.messages)
    made_at: dict[str | None, int] = {}
    late: dict[int, dict[int, set[str | None]]] = {}  # By where the results begin, and where the calls are.
    last_prompt = last_answered = last_word = -1
    for position, message in enumerate(messages):
        for item in message.contents:
            if item.type == "function_call":
                made_at[item.call_id] = position
            elif item.type == "function_result" and (at := made_at.pop(item.call_id, position)) < last_answered:
                late.setdefault(last_word + 1, {}).setdefault(at, set()).add(item.call_id)
        if message.role == "user":
            last_prompt = position
        elif message.role == "assistant":
            last_answered = last_prompt
        last_word = last_word if message.role == "tool" else position
    if not late:
        return
    moved: dict[int, list[Message]] = {}
    for position, origins in late.items():
        calls: list[Content] = []
        for at, call_ids in origins.items():
            contents = messages[at].contents
            stays = any(item.type == "function_call" and item.call_id not in call_ids for item in contents)
            calls += [item for item in contents if not stays or item.call_id in call_ids]
            left = [item for item in contents if stays and item.call_id not in call_ids]
            messages[at] = _with_contents(messages[at], left)
        # A copy is still marked as history, so it is not saved a second time.
        moved[position] = [_with_contents(messages[at], calls)]
    context.messages = [each for n, own in enumerate(messages) for each in (*moved.get(n, ()), own) if each.contents]


def _positions(messages: list[Message]) -> tuple[dict[str | None, int], dict[str | None, int]]:
    """Of the calls that have no result, and of the results. Some providers use an id again: its last use counts."""
    unanswered: dict[str | None, int] = {}
    answered: dict[str | None, int] = {}
    for position, message in enumerate(messages):
        for item in message.contents:
            if item.type == "function_call":
                unanswered[item.call_id] = position
                answered.pop(item.call_id, None)
            elif item.type == "function_result":
                answered[item.call_id] = position
                unanswered.pop(item.call_id, None)
    return unanswered, answered


def _without_call(message: Message, call_id: str | None) -> Message:
    kept = [item for item in message.contents if (item.type, item.call_id) != ("function_call", call_id)]
    return _with_contents(message, kept)


def _with_contents(message: Message, contents: list[Content]) -> Message:
    changed = copy(message)
    changed.contents = contents
    return changed
