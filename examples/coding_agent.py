"""A coding agent with the framework's own shell tool, held to a few programs and one folder.

pip install --pre agent-framework-tools
python examples/coding_agent.py

The model is scripted. The shell is real, and works in ./workspace.
"""

import asyncio
import os
from pathlib import Path

from agent_framework import Agent
from agent_framework_tools.shell import LocalShellTool

from spanseal import Bridge
from spanseal.testing import ScriptedClient, call

WORKSPACE = Path("workspace")
SCRIPT = [
    call("write_file", path="notes.txt", text="one\ntwo\n"),
    call("run_shell", command="ls | wc -l"),
    call("write_file", path="../outside.txt", text="x"),
    call("run_shell", command="ls && rm -r notes.txt"),
    call("run_shell", command="echo $(whoami)"),
    call("run_shell", command="echo $API_KEY"),
    call("run_shell", command="wc --files0-from=../secret"),
    call("run_shell", command="wc -l notes.txt"),
    "I did what I was allowed to.",
]


def write_file(path: str, text: str) -> str:
    """Write a file in the workspace."""
    (WORKSPACE / path).write_text(text)
    return f"Wrote {path}."


async def main() -> None:
    # The policy takes the place of the shell tool's approval of every command. It is not a sandbox.
    shell = LocalShellTool(
        mode="stateless",
        workdir=WORKSPACE,
        clean_env=True,  # Otherwise each command gets this process's secrets.
        env={"PATH": os.defpath},
        approval_mode="never_require",
        acknowledge_unsafe=True,
    )
    with Bridge(policy=Path(__file__).with_suffix(".yaml")) as bridge:
        tools = [shell.as_function(), write_file]
        agent = Agent(client=ScriptedClient(SCRIPT), name="coder", tools=tools, middleware=bridge.middleware)
        reply = await agent.run("Tidy up the workspace")
    for message in reply.messages:
        for item in message.contents:
            if item.type == "function_result":
                print(item.result.splitlines()[0])


if __name__ == "__main__":
    WORKSPACE.mkdir(exist_ok=True)
    asyncio.run(main())
