"""What the three middleware tell each other about a run."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from agent_framework import Content, Message

from spanseal.adapters.agent_framework.auto_approval import AutoApproval
from spanseal.adapters.agent_framework.internals import Starter
from spanseal.client.proposal import Proposal
from spanseal.client.runs import Run


class FrameworkRun(Run):
    """What the runs of agents and of workflows have in common."""

    starter: Starter | None = None
    cannot_pause = False

    def started_by(self, starter: Starter | None) -> None:
        """A participant's requests leave through its workflow, so they get no further than that one's do."""
        self.starter, outer = starter, self.parent
        self.cannot_pause = bool(starter or (isinstance(outer, WorkflowRun) and outer.cannot_pause))

    def real_runs(self) -> Iterator[Run]:
        """A background task is meant to outlive the run that started it."""
        return iter([self]) if self.starter == "background" else super().real_runs()


class WorkflowRun(FrameworkRun):
    """That of a workflow, or of the agent that `as_agent` made of one."""


class AgentRun(FrameworkRun):
    offered_tools: Sequence[object] = ()
    host_tools: Collection[str] = ()  # The framework hands calls to these back to the application.
    runtime_arguments: Mapping[str, Any] | None = None
    reply_messages: Sequence[Message] = ()
    auto_approval: AutoApproval | None = None
    loses_requests = False
    has_session = True
    fides: object = None
    asked_by_fides: Mapping[str | None, Proposal] = {}  # By the id of the call.

    @property
    def waits_in_place(self) -> bool:
        """Whether an `ask` cannot pause the run. Without a session, some hosts still have ways to resume one."""
        return self.cannot_pause or (not self.has_session and self.client.settings.ask_timeout is not None)

    async def asks_again(self, response: Content) -> bool:
        """Whether an approval that has no review gets a new request, and not an error.

        Some hosts forget their request on an error, and no host saw one that the application answered.
        """
        auto = self.auto_approval
        return self.loses_requests or bool(auto and (await auto.gave(response) or await auto.would_give(response)))

    def proposed_call(self, occurrence_id: str | None) -> Content | None:
        """A call as the model's last reply made it."""
        calls = (item for message in self.reply_messages for item in message.contents if item.type == "function_call")
        return next((call for call in calls if occurrence_id and call.id == occurrence_id), None)
