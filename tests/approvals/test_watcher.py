"""One watcher serves all the calls that wait in a process."""

import asyncio
import threading

import psycopg
import pytest

from spanseal import Denied, LedgerUnavailable
from spanseal.approvals import desk, watcher
from spanseal.context import blocking
from spanseal.protocol.messages import Review

from support.faults import locked

ASK = "default: deny\nrules: [{id: all, tools: [refund], effect: ask, expires: 1h, reviewers: ['user:dana']}]\n"
LISTENERS = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND query = 'LISTEN spanseal'"


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(watcher, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(watcher, "UNALERTED_LOOK_SECONDS", 3600)


def counted(monkeypatch, module, name):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given, **named: (calls.append(given), real(*given, **named))[1])
    return calls


async def until(holds):
    async with asyncio.timeout(20):
        while not holds():
            await asyncio.sleep(0.01)


async def waiting_calls(world, count):
    """Returns the bridge, and the task of each call by its decision, once the watcher has them all."""
    bridge = world.bridge(ASK)

    @bridge.guard(ask_timeout=7200)
    async def refund(order: int):
        return order

    tasks = [asyncio.create_task(refund(order)) for order in range(count)]
    await until(lambda: sum(len(each.waiting) for each in watcher._watchers.values()) == count)
    return bridge, {call.decision_id: tasks[call.arguments["order"]] for call in bridge.approvals.pending()}


def approve(world, decision_id):
    another_worker = world.bridge(ASK, traced=False)._client.gate
    blocking(another_worker.ask(Review(decision_id=decision_id, approved=True, reviewer="user:dana")))


async def test_an_answer_from_another_worker_wakes_only_its_own_call(any_world, monkeypatch):
    _, calls = await waiting_calls(any_world, 5)
    described, (answered, task) = counted(monkeypatch, desk, "describe"), calls.popitem()
    assert [thread.name for thread in threading.enumerate()].count("spanseal-watcher") == 1

    approve(any_world, answered)
    await asyncio.wait_for(task, 20)

    assert {decision.decision_id for _, decision in described} == {answered}
    for task in calls.values():
        task.cancel()
    await until(lambda: not watcher._watchers)


async def test_waiting_needs_no_write_lock_and_ends_at_the_expiry(any_world, skip_ahead):
    bridge, calls = await waiting_calls(any_world, 1)
    [(decision_id, task)] = calls.items()
    with locked(any_world):
        waiting = asyncio.create_task(bridge.approvals.wait(decision_id))
        await until(lambda: sum(len(each.waiting) for each in watcher._watchers.values()) == 2)
    skip_ahead(hours=1, minutes=1)

    assert (await asyncio.wait_for(waiting, 20)).status == "expired"
    with pytest.raises(Denied, match="expired"):
        await asyncio.wait_for(task, 20)


async def test_closing_the_bridge_ends_every_wait(any_world):
    bridge, calls = await waiting_calls(any_world, 2)
    bridge.close()
    ends = await asyncio.wait_for(asyncio.gather(*calls.values(), return_exceptions=True), 20)
    assert [type(end) for end in ends] == [LedgerUnavailable] * 2


async def test_postgres_is_asked_only_when_it_alerts_and_is_polled_once_that_line_is_cut(
    make_world, postgres_server, monkeypatch
):
    world = make_world(postgres_server.new_database())
    looks = counted(monkeypatch, watcher, "_changed")
    _, calls = await waiting_calls(world, 2)
    await until(lambda: looks and len(looks[-1][0]) == 2)
    looks.clear()
    approve(world, next(iter(calls)))
    await asyncio.wait_for(calls.pop(next(iter(calls))), 20)
    assert 1 <= len(looks) <= 4  # The approval, the start and the result, and one that was under way.

    assert world.sql(f"SELECT pg_terminate_backend(pid) FROM ({LISTENERS}) AS listeners") == [(True,)]
    approve(world, next(iter(calls)))
    await asyncio.wait_for(asyncio.gather(*calls.values()), 20)


async def test_a_wait_ends_behind_a_pooler_and_leaves_no_listener_on_its_session(make_world, postgres_server):
    world = make_world(postgres_server.new_database())
    with postgres_server.pooler(world.ledger) as world.ledger:
        _, calls = await waiting_calls(world, 1)
        approve(world, *calls)
        assert await asyncio.wait_for(*calls.values(), 20) == 0
        with psycopg.connect(world.ledger, autocommit=True) as neighbour:
            assert neighbour.execute("SELECT pg_listening_channels()").fetchall() == []
        world.close()
