"""Serves examples/ag_ui_app.py on the given port. The model refunds the orders named, then repeats the results.

The path's first part says how the agent is built. A header names the user.
"""

import re
import runpy
import sys
from pathlib import Path

import uvicorn
from agent_framework import Agent, ToolApprovalMiddleware, tool
from fastapi import FastAPI, Request

from spanseal import Bridge
from spanseal.testing import ScriptedClient, call

EXAMPLES = Path(__file__).parents[2] / "examples"
create_app = runpy.run_path(EXAMPLES / "ag_ui_app.py")["create_app"]


def get_order(order: int) -> str:
    return "delivered"


def refund(order: int, amount: float) -> str:
    return "refunded"


def model(messages):
    results = [item.result for message in messages for item in message.contents if item.type == "function_result"]
    refunds = [call("refund", order=int(order), amount=101) for order in re.findall(r"\d+", messages[0].text)]
    return " | ".join(sorted(results)) or [call("get_order", order=7), *refunds]


def signed_in(request: Request) -> str:
    return request.headers["X-User"]


with Bridge(EXAMPLES / "support.yaml") as bridge:
    app = FastAPI()
    for name, mode, middleware in [
        ("rule", "never_require", []),
        ("always-require", "always_require", []),
        ("approver", "never_require", [ToolApprovalMiddleware()]),
    ]:
        agent = Agent(ScriptedClient(model), tools=[get_order, tool(refund, approval_mode=mode)], middleware=middleware)
        app.mount(f"/{name}", create_app(bridge, agent, signed_in))
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
