"""Keeps a reply's calls together when a rule pauses the run in the middle of them.

The framework pauses before a batch or not at all. After our pause, the results of the calls that did run are in the
agent's reply, but never reach a provider that holds the history, nor a history that is saved at each model call. So
they wait in the session, and join the model call that brings the other results.
"""

from agent_framework import AgentResponseUpdate, AgentSession, ChatContext, Content, Message

from spanseal.adapters.agent_framework import internals
from spanseal.adapters.agent_framework.marks import is_for_a_person

_KEY = "spanseal.paused_batch"


class Batch:
    """Reads a run's output, and saves its last batch if that is paused."""

    def __init__(self, session: AgentSession | None) -> None:
        self._state = session.state if session else {}
        saved = self._state.get(_KEY, {})
        self._waiting: list[str | None] = list(saved.get("waiting", ()))
        self._results: list[Content] = [Content.from_dict(result) for result in saved.get("results", ())]
        self._paused = False
        if session and saved:
            internals.await_all_answers(session, is_for_a_person)

    def read(self, message: Message | AgentResponseUpdate) -> None:
        for item in message.contents:
            if item.type == "function_call":
                self._waiting, self._results, self._paused = [], [], False
            elif item.type == "function_result" and message.role == "tool":
                self._results.append(item)
            elif item.function_call and is_for_a_person(item):
                self._waiting.append(item.function_call.call_id)
                self._paused = True
        if self._paused:
            self._state[_KEY] = {"waiting": self._waiting[:], "results": [each.to_dict() for each in self._results]}


def complete_batch(context: ChatContext) -> bool:
    """If the prompt ends with the answers to a paused batch, adds the results that it lacks and returns True."""
    if not (saved := context.session and context.session.state.get(_KEY)):
        return False
    messages = list(context.messages)
    sent: dict[str | None, int] = {}  # Where the results of the last reply are.
    for position, message in enumerate(messages):
        for item in message.contents:
            if item.type == "function_call":
                sent.clear()  # Some providers use an id again in each reply.
            elif item.type == "function_result":
                sent[item.call_id] = position
    if sent.keys().isdisjoint(saved["waiting"]):
        return False
    if lacking := [Content.from_dict(result) for result in saved["results"] if result["call_id"] not in sent]:
        messages.insert(min(sent.values()), Message("tool", lacking))
        context.messages = messages
    return True


def forget_batch(context: ChatContext) -> None:
    if context.session:
        context.session.state.pop(_KEY, None)
