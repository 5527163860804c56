"""Gates a tool of the OpenAI Agents SDK. The model is scripted: it asks for two refunds, and the second is denied.

pip install openai-agents
python examples/guard_openai_agents.py
"""

from pathlib import Path

from agents import Agent, RunContextWrapper, Runner, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

from spanseal import Bridge

set_tracing_disabled(True)  # Otherwise the SDK sends its traces to OpenAI.
bridge = Bridge(policy=Path(__file__).with_name("guard.yaml"))


@function_tool
@bridge.guard(on_deny="tell_model", exclude=["context"])
async def refund(context: RunContextWrapper, order: int, amount: float) -> str:
    """Refund an order."""
    return f"Refunded {amount} for order {order}."


calls = [function_call("refund", {"order": n, "amount": amount}, call_id=str(n)) for n, amount in ((1, 25), (2, 900))]
model = ScriptedModel([calls, [assistant_message("Done.")]])
agent = Agent("support", model=model, tools=[refund])

with bridge.acting_for("user:alice"), bridge.run(agent="support"):
    Runner.run_sync(agent, "Refund orders 1 and 2")

for item in model.calls[-1].input:
    if item.get("type") == "function_call_output":
        print("The model was told:", item["output"])
