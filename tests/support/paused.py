"""A run that waits for a person."""

import json

from agent_framework import AgentSession, Message

from spanseal.testing import call

from support.world import POLICY, tool_results

LARGE = call("refund", order=7, amount=250)
START_TASK = call("background_agents_start_task", agent_name="helper", input="Go", description="Tidy up")
AWAIT_TASK = call("background_agents_wait_for_first_completion", task_ids=[1])


class Paused:
    """A run that waits for approval, as a host would store it."""

    def __init__(self, world, run):
        self.world, self.run = world, run

    async def start(self, proposed=LARGE, policy=POLICY, tools=None, **options):
        self.bridge, self.tools = self.world.bridge(policy, **options), tools
        agent, session = self.world.agent(self.bridge, proposed, tools=tools), AgentSession()
        with self.bridge.acting_for("user:alice"):
            self.requests = (await self.run(agent, session=session)).user_input_requests
        self.snapshot, self.request = json.dumps(session.to_dict()), self.requests[0]
        self.id = self.request.additional_properties["loopgrid.decision_id"]

    def approve(self, request=None, **answer):
        return self.bridge.review(request or self.request, **{"approved": True, "reviewer": "user:dana"} | answer)

    async def resume(self, *responses, subject="user:alice", policy=None):
        """Returns what the model is told."""
        bridge = self.world.bridge(policy, traced=False) if policy else self.bridge
        agent = self.world.agent(bridge, "Done.", tools=self.tools)
        responses = responses or [self.request.to_function_approval_response(True)]
        with bridge.acting_for(subject):
            self.reply = await self.run(
                agent, Message("user", responses), session=AgentSession.from_dict(json.loads(self.snapshot))
            )
        return tool_results(agent.client)

    def incidents(self):
        return [payload["code"] for payload in self.world.payloads(self.id, "incident_flagged")]
