"""Starts a gate service and the inbox, and runs an agent that holds nothing but a credential. `make gate` runs it.

The model is scripted. One refund is paid at once, and the other waits until you approve it in the inbox.
Arguments, such as --open, go to `spanseal serve`.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from agent_framework import Agent

from spanseal import Bridge
from spanseal.testing import ScriptedClient, call

SPANSEAL = [sys.executable, "-m", "spanseal"]


def refund(order: int, amount: float) -> str:
    print(f"Paid {amount} on order {order}.", flush=True)
    return "paid"


def run_agent(url: str, credential: str) -> None:
    """All that an agent's own process needs."""
    model = ScriptedClient(
        [call("refund", order=42, amount=25), call("refund", order=43, amount=250), "Both are paid."]
    )
    with Bridge(gate=url, credential=credential, ask_timeout=3600) as bridge, bridge.acting_for("user:alice"):
        agent = Agent(name="support", client=model, tools=[refund], middleware=bridge.middleware)
        asyncio.run(agent.run("Refund orders 42 and 43."))


with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory() as folder, ExitStack() as running:
    where = ["--ledger", f"{folder}/trial.db", "--keys", f"{folder}/keys"]

    def start(*command: str | os.PathLike[str], **options: int) -> subprocess.Popen[bytes]:
        process = running.enter_context(subprocess.Popen([*SPANSEAL, *command, *where], **options))  # noqa: S603
        running.callback(process.terminate)
        return process

    added = start("clients", "add", "support-bot", "--subjects", "user:*", "--json", stdout=subprocess.PIPE)
    credential = json.load(added.stdout)["credential"]
    gate = start(
        "gate", "--policy", Path(__file__).with_name("support.yaml"), "--port", "0", "--json", stdout=subprocess.PIPE
    )
    url = json.loads(gate.stdout.readline())["url"]
    print(f"The gate listens at {url}. Its ledger, {where[1]}, is deleted at the end.", flush=True)
    inbox = start("serve", "--inbox-as", "user:dana", *sys.argv[1:])
    run_agent(url, credential)
    print("The agent has finished. Look at the evidence, then stop with Ctrl+C.", flush=True)
    inbox.wait()
