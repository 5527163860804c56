"""Forks workers that race for limits and approvals, and kills them at seeded moments. Each tool prints that it ran."""

import asyncio
import json
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

from agent_framework import Agent, AgentSession, Content, Message

from spanseal import Bridge
from spanseal.testing import ScriptedClient, call

WORKERS = 3
bridge, kills, paused = Bridge(sys.argv[1]), int(sys.argv[2]), Path("paused")


async def refund(amount: int) -> str:
    os.write(1, f"{bridge.current_decision_id}\n".encode())
    await asyncio.sleep(0.001)
    return "refunded"


def agent(*script):
    return Agent(client=ScriptedClient(script), tools=[refund], middleware=bridge.middleware)


async def spend():
    with bridge.acting_for(f"user:{int(time.time() * 2)}"):  # All workers share a new budget each half second.
        await agent([call("refund", amount=1), call("refund", amount=1)], "Done.").run("Go")


async def ask_and_approve():
    session = AgentSession()
    with bridge.acting_for("user:alice"):
        (request,) = (await agent(call("refund", amount=500)).run("Go", session=session)).user_input_requests
    response = await bridge.review(request, approved=True, reviewer="user:dana")
    draft = paused / f"{time.time_ns()}.draft"
    draft.write_text(json.dumps([session.to_dict(), response.to_dict()]))
    draft.rename(draft.with_suffix(".json"))


async def resume_the_newest():
    if newest := max(paused.glob("*.json"), default=None):
        session, response = json.loads(newest.read_text())
        answer = Message("user", [Content.from_dict(response)])
        with bridge.acting_for("user:alice"):
            await agent("Done.").run(answer, session=AgentSession.from_dict(session))


async def work(chance):
    parent = os.getppid()
    while os.getppid() == parent:
        await chance.choice([spend, ask_and_approve, resume_the_newest, resume_the_newest])()


def start(seed):
    if pid := os.fork():
        return pid
    try:
        asyncio.run(work(random.Random(seed)))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


paused.mkdir()
asyncio.run(ask_and_approve())  # So that the children start warm, and with a writer that was in use.
chance, workers, all_killed = random.Random(7), [start(-n) for n in range(WORKERS)], True
for number in range(kills):
    time.sleep(chance.uniform(0, 0.15))
    victim = chance.randrange(WORKERS)
    all_killed &= kill(workers[victim])
    workers[victim] = start(number + 1)
sys.exit(0 if all([all_killed, *map(kill, workers)]) else "A worker ended by itself.")
