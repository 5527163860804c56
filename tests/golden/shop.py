"""The application that wrote the golden ledgers, and that carries on with them. It uses only what every release has."""

import asyncio

from agent_framework import Agent, AgentSession, Content, Message

from spanseal.testing import ScriptedClient, call


class Shop:
    def __init__(self, bridge):
        self.bridge, self.ran = bridge, []

        def get_order(order: int) -> dict:
            """Look up an order."""
            self.ran.append(bridge.current_decision_id)
            return {"id": order, "paid": 600}

        def refund(order: int, amount: int) -> str:
            """Refund an order."""
            self.ran.append(bridge.current_decision_id)
            return "refunded"

        def credit(limit: str, order: int, amount: int) -> str:
            """Give store credit, which counts against the limit that it names."""
            self.ran.append(bridge.current_decision_id)
            return "credited"

        def send_email() -> str:
            """Write to the customer."""
            self.ran.append(bridge.current_decision_id)
            return "sent"

        self.tools = [get_order, refund, credit, send_email]

    def runs(self, tool, subject="user:alice", session=None, **arguments):
        """Whether the call ran."""
        before = len(self.ran)
        self.run([call(tool, **arguments), "Done."], "Go", session and AgentSession.from_dict(session), subject)
        return len(self.ran) > before

    def look_up(self):
        """Returns the saved session of a conversation that has looked up order 7."""
        self.run([call("get_order", order=7), "Done."], "Go", session := AgentSession())
        return session.to_dict()

    def ask(self):
        """Returns what a host saves of a refund that waits."""
        script, session = [call("get_order", order=7), call("refund", order=7, amount=500)], AgentSession()
        (request,) = self.run(script, "Go", session).user_input_requests
        response = request.to_function_approval_response(True)
        decision_id = request.additional_properties["loopgrid.decision_id"]
        return {"id": decision_id, "session": session.to_dict(), "response": response.to_dict()}

    def resume(self, paused, **options):
        answer = Message("user", [Content.from_dict(paused["response"])])
        self.run(["Done."], answer, AgentSession.from_dict(paused["session"]), **options)

    def run(self, script, message, session=None, subject="user:alice", name="support"):
        agent = Agent(client=ScriptedClient(script), name=name, tools=self.tools, middleware=self.bridge.middleware)

        async def run():
            with self.bridge.acting_for(subject):
                return await agent.run(message, session=session)

        reply = asyncio.run(run())
        self.bridge.span_processor.force_flush()
        return reply
