"""A bridge that nobody closes."""

import asyncio
import gc
import os
import threading
import warnings

import pytest

from spanseal import Bridge
from spanseal.testing import call

from support.waiting import until
from support.world import ALLOW_ALL


def held():
    return sum(thread.name.startswith("spanseal") for thread in threading.enumerate()), len(os.listdir("/dev/fd"))  # noqa: PTH208


async def test_a_bridge_for_each_request_is_collected_after_writing_what_it_holds(world):
    policy, requests, (threads, descriptors), most = world.policy(ALLOW_ALL), 100, held(), 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        for _ in range(requests):
            await world.agent(Bridge(policy, world.ledger, keys=world.keys), call("get_order", order=1), "Done.").run(
                "Go"
            )
            most = max(most, held()[0] - threads)
        await asyncio.sleep(0.2)  # The event loop holds the last run until then.
        gc.collect()
    until(lambda: held()[0] <= threads and held()[1] - descriptors < 10)

    assert most < 70
    assert sum("never closed" in str(warning.message) for warning in caught) == requests
    assert (world.statuses(), world.statuses("run")) == (["executed"] * requests, ["completed"] * requests)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_an_agent_or_a_guarded_function_keeps_its_bridge_open(world):
    def bridge():
        return Bridge(world.policy(ALLOW_ALL), world.ledger, keys=world.keys)

    agent, guarded = world.agent(bridge(), call("get_order", order=1), "Done."), bridge().guard(world.get_order)
    gc.collect()
    await agent.run("Go")
    await guarded(2)
    assert world.ran == [("get_order", 1), ("get_order", 2)]
    del agent, guarded
    gc.collect()
