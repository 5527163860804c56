"""Plays one conversation through a real agent: the recorded replies as its model, the results as its tools."""

import secrets
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from agent_framework import (
    Agent,
    AgentResponse,
    AgentSession,
    Content,
    FunctionInvocationContext,
    FunctionTool,
    Message,
)

from spanseal.bridge import Bridge, embedded_in
from spanseal.errors import Denied
from spanseal.evidence.attributes import DECISION_ID
from spanseal.evidence.canonical import Json
from spanseal.replay.conversations import Exchange, Turn
from spanseal.testing import ScriptedClient


class Player:
    def __init__(
        self, bridge: Bridge, *, stream: bool, subject: str | None, reviewer: str | None, claims: Json | None = None
    ) -> None:
        self._claims = claims
        self._bridge = bridge
        embedded_in(bridge).own_paths = []  # No recorded call runs, and its paths were another machine's.
        self._stream = stream
        self._subject = subject
        self._reviewer = reviewer
        self._turns: deque[Turn] = deque()
        self._results: dict[str, str] = {}

    async def play(self, exchanges: Sequence[Exchange]) -> None:
        """The model goes on as recorded, whatever the gate says."""
        names = {call.tool for exchange in exchanges for turn in exchange.turns for call in turn.calls}
        tools = [FunctionTool(name=name, func=self._tool, input_model={"type": "object"}) for name in sorted(names)]
        longest = max((len(exchange.turns) for exchange in exchanges), default=0)
        no_caps = {"max_iterations": longest + 2, "max_consecutive_errors_per_request": longest + 2}
        client = ScriptedClient(self._next_reply, model="recorded", function_invocation_configuration=no_caps)
        agent = Agent(client=client, name="replay", tools=tools, middleware=self._bridge.middleware)
        session = AgentSession()
        with self._bridge.acting_for(self._subject, claims=self._claims) if self._subject else nullcontext():
            for exchange in exchanges:
                self._turns, self._results = deque(exchange.turns), {}
                messages = [Message(role, [text]) for role, text in exchange.prompts]
                while self._turns or messages:
                    requests = (await self._run(agent, session, messages)).user_input_requests
                    answers = [await self._answer(request) for request in requests]
                    messages = [Message("user", answers)] if answers else []

    async def _run(self, agent: Agent[Any], session: AgentSession, messages: list[Message]) -> AgentResponse[Any]:
        if self._stream:
            return await agent.run(messages, session=session, stream=True).get_final_response()
        return await agent.run(messages, session=session)

    async def _answer(self, request: Content) -> Content:
        """A call that the reviewer cannot clear is rejected, so that it does not wait among the real ones."""
        try:
            if self._reviewer:
                answer = await self._bridge.review(request, approved=True, reviewer=self._reviewer, reason="replay")
                if not self._bridge.approvals.get(request.additional_properties[DECISION_ID]).missing:
                    return answer
        except Denied:
            pass  # The rule does not take this reviewer. That is recorded, and the call does not run.
        return request.to_function_approval_response(False)

    def _next_reply(self, _: Sequence[Message]) -> list[str | Content]:
        turn = self._turns.popleft() if self._turns else Turn("", [])
        contents: list[str | Content] = [turn.text] if turn.text else []
        for call in turn.calls:
            occurrence = f"replay-{secrets.token_hex(8)}"
            self._results[occurrence] = call.result
            contents.append(
                Content.from_function_call(
                    call.call_id, call.tool, arguments=call.arguments, id=occurrence, hosted=call.hosted
                )
            )
        return contents

    # The odd name keeps clear of any argument that a recorded call could have.
    async def _tool(self, _replay_context: FunctionInvocationContext, **_: object) -> str:
        return self._results[_replay_context.metadata["function_call_occurrence_id"]]
