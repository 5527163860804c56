"""What the three middleware tell each other about a run."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from agent_framework import Content, Message

from spanseal.gate.runs import Run


class AgentRun(Run):
    offered_tools: Sequence[object] = ()
    host_tools: Collection[str] = ()  # The framework hands calls to these back to the application.
    runtime_arguments: Mapping[str, Any] | None = None
    reply_messages: Sequence[Message] = ()

    def proposed_call(self, occurrence_id: str | None) -> Content | None:
        """A call as the model's last reply made it."""
        calls = (item for message in self.reply_messages for item in message.contents if item.type == "function_call")
        return next((call for call in calls if occurrence_id and call.id == occurrence_id), None)
