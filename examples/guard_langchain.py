"""Gates a LangChain tool. The model is scripted: it asks for two refunds, and the policy denies the second.

pip install langchain
python examples/guard_langchain.py
"""

from pathlib import Path

from langchain.agents import create_agent
from langchain.tools import tool
from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage

from spanseal import Bridge

bridge = Bridge(policy=Path(__file__).with_name("guard.yaml"))


@tool
@bridge.guard(on_deny="tell_model")
def refund(order: int, amount: float) -> str:
    """Refund an order."""
    return f"Refunded {amount} for order {order}."


class Scripted(FakeMessagesListChatModel):
    def bind_tools(self, tools, **options):
        return self


calls = [{"id": str(n), "name": "refund", "args": {"order": n, "amount": amount}} for n, amount in ((1, 25), (2, 900))]
agent = create_agent(Scripted(responses=[AIMessage("", tool_calls=calls), AIMessage("Done.")]), [refund])

with bridge.acting_for("user:alice"), bridge.run(agent="support"):
    result = agent.invoke({"messages": ["Refund orders 1 and 2"]})

for message in result["messages"]:
    if message.type == "tool":
        print("The model was told:", message.content)
