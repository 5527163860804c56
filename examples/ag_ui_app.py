"""Serves an agent over AG-UI, with a route on which a second person answers its approval requests.

pip install agent-framework-ag-ui
Pass `create_app` your bridge, your agent, and the function that names the signed-in user of a request.
"""

from collections.abc import Callable

from ag_ui.core import EventType
from agent_framework import Agent, agent_middleware
from agent_framework_ag_ui import AgentFrameworkAgent, add_agent_framework_fastapi_endpoint
from fastapi import Body, FastAPI, HTTPException, Request

from spanseal import Bridge, Denied
from spanseal.errors import BadInput


class WithDecisionIds(AgentFrameworkAgent):
    """Adds `decision_id` to each `function_approval_request` event. AG-UI leaves a request's properties out."""

    def __init__(self, agent: Agent) -> None:
        # With two of its `confirm_changes` calls in a reply, AG-UI would send the model a result that has no call.
        super().__init__(agent, require_confirmation=False)
        self._decision_ids = {}

        def note(update):
            for request in update.user_input_requests:
                self._decision_ids[request.id] = request.additional_properties.get("loopgrid.decision_id")

        @agent_middleware
        async def note_decisions(context, call_next):
            await call_next()
            if context.stream:
                context.result.with_update_transform(note)

        agent.middleware = [note_decisions, *agent.middleware]

    async def run(self, input_data, **options):
        async for event in super().run(input_data, **options):
            if event.type == EventType.CUSTOM and event.name == "function_approval_request":
                event.value["decision_id"] = self._decision_ids.pop(event.value["id"], None)
            yield event


def create_app(bridge: Bridge, agent: Agent, signed_in: Callable[[Request], str]) -> FastAPI:
    app = FastAPI()
    served = WithDecisionIds(bridge.protect(agent))
    add_agent_framework_fastapi_endpoint(app, served, "/agent", authorization_scope_resolver=signed_in)

    @app.middleware("http")
    async def name_the_subject(request: Request, call_next):
        with bridge.acting_for(signed_in(request)):
            return await call_next(request)

    @app.post("/reviews/{decision_id}")
    def review(decision_id: str, request: Request, approved: bool = Body(embed=True)) -> None:
        try:
            bridge.record_human_review(decision_id, reviewer=signed_in(request), approved=approved)
        except Denied as denial:
            raise HTTPException(403, str(denial)) from None
        except BadInput as error:
            raise HTTPException(400, str(error)) from None

    return app
