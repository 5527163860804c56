"""An agent and its sub-agent under one budget of three searches. The models are scripted.

python examples/shared_budget.py
spanseal log
"""

import asyncio
from pathlib import Path

from agent_framework import Agent

from spanseal import Bridge
from spanseal.testing import ScriptedClient, call


def search(query: str) -> str:
    """Search the web."""
    print(f"Searching for {query}")
    return "Some pages."


async def main() -> None:
    searches = [call("search", query=f"detail {n}") for n in range(1, 5)]
    researcher = Agent(client=ScriptedClient([*searches, "Here is what I found."]), name="researcher", tools=[search])
    script = [call("search", query="overview"), call("researcher", task="Find the details"), "The report is ready."]
    lead = Agent(client=ScriptedClient(script), name="lead", tools=[search, researcher.as_tool()])

    with Bridge(policy=Path(__file__).with_suffix(".yaml")) as bridge:
        bridge.protect(lead)  # This reaches the researcher too.
        print((await lead.run("Write a report")).text)


if __name__ == "__main__":
    asyncio.run(main())
