"""Gates a tool of Pydantic AI. The model is scripted: it asks for two refunds, and the policy denies the second.

pip install pydantic-ai-slim
python examples/guard_pydantic_ai.py
"""

from pathlib import Path

from pydantic_ai import Agent, ModelResponse, RunContext, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from spanseal import Bridge

bridge = Bridge(policy=Path(__file__).with_name("guard.yaml"))


def scripted(messages, info):
    if len(messages) == 1:
        return ModelResponse([ToolCallPart("refund", {"order": n, "amount": due}) for n, due in ((1, 25), (2, 900))])
    for part in messages[-1].parts:
        print("The model was told:", part.content)
    return ModelResponse([TextPart("Done.")])


agent = Agent(FunctionModel(scripted), name="support")


@agent.tool
@bridge.guard(on_deny="tell_model", exclude=["context"])
def refund(context: RunContext, order: int, amount: float) -> str:
    """Refund an order."""
    return f"Refunded {amount} for order {order}."


if __name__ == "__main__":
    with bridge.acting_for("user:alice"), bridge.run(agent="support"):
        agent.run_sync("Refund orders 1 and 2")
