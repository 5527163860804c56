"""Tells the approvals that the application's own code gives, as with `ToolApprovalMiddleware`, from all others."""

import inspect

from agent_framework import AgentContext, Content, ToolApprovalMiddleware

from spanseal.adapters.agent_framework import internals
from spanseal.adapters.agent_framework.marks import is_for_a_person


class AutoApproval:
    """One for each call of `Agent.run`, however often other middleware starts the agent within it."""

    def __init__(self, context: AgentContext) -> None:
        installed = getattr(context.agent, "middleware", None) or ()
        self._approvers = [each for each in installed if isinstance(each, ToolApprovalMiddleware)]
        self._session = context.session
        self._ruled: dict[tuple[object, ...], bool] = {}
        self.proposed: list[Content] = []  # The calls that the model has made. They get their ids later.
        internals.pass_on_requests(is_for_a_person)
        if self._approvers and self._session:
            internals.answer_by_call(self._session, context.messages, is_for_a_person)

    def held_back(self) -> list[Content]:
        """The requests that may be in a queue: `ToolApprovalMiddleware` shows the host one at a time."""
        return internals.pending_requests(self._session) if self._approvers and self._session else []

    async def gave(self, response: Content) -> bool:
        """Nothing outside can have answered a call that was made in this very run.

        An older answer lay in the session, which proves nothing, so the rules are asked again.
        """
        call = response.function_call
        if call is None or call.id is None or is_for_a_person(response):
            return False
        return any(call.id == each.id for each in self.proposed) or await self._by_code(call)

    async def would_give(self, approval: Content) -> bool:
        """By a rule in its code, or by a standing one in the session."""
        call, session = approval.function_call, self._session
        if call is None or session is None or is_for_a_person(approval):
            return False
        standing = (internals.has_standing_approval(each, session, approval) for each in self._approvers)
        return any(standing) or await self._by_code(call)

    async def _by_code(self, call: Content) -> bool:
        key = (call.id, call.name, repr(call.arguments))  # A response from outside can put any call under an id.
        if key not in self._ruled:
            self._ruled[key] = await self._ask_rules(call)
        return self._ruled[key]

    async def _ask_rules(self, call: Content) -> bool:
        for rule in (rule for approver in self._approvers for rule in approver.auto_approval_rules):
            answer = rule(call)
            if await answer if inspect.isawaitable(answer) else answer:
                return True
        return False
