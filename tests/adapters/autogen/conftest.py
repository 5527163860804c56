import asyncio
import json

import pytest
from autogen_core.tool_agent import ToolException

from spanseal.adapters.autogen import GateHandler

from support.adapters import TOOLS, gated, runtime_with


@pytest.fixture(params=["core", "agentchat"])
def send(request):
    """Makes one call, and returns the text of its result or refusal."""

    async def send(bridge, tools, proposed, token=None, **options):
        try:
            if request.param == "agentchat":
                workbench = gated(bridge, tools, **options)
                return (await workbench.call_tool(proposed.name, json.loads(proposed.arguments), token)).to_text()
            async with runtime_with(tools, GateHandler(bridge, **options)) as runtime:
                return (await runtime.send_message(proposed, TOOLS, cancellation_token=token)).content
        except ToolException as error:
            return error.content
        except asyncio.CancelledError:
            if asyncio.current_task().cancelling():
                raise
            return f"{proposed.name} was cancelled."

    return send
