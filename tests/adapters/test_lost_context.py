"""A fork, a bare thread, or a run that has ended can only make a ruling stricter."""

import asyncio
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from contextvars import copy_context

import pytest

from spanseal import Denied
from spanseal.client import waiting

from support.core import eventually
from support.plain import denial

ADMINS = "rules: [{id: admins, tools: [wipe], when: \"'admin' in claims.roles\", effect: allow}]"
TAINT = """\
default: allow
rules: [{id: taint, tools: [send_email], when: "history.exists(t, t in ['fetch_page', \\"read_mail\\"])", effect: deny}]
"""
INHERITED = {}  # What a forked worker finds.


def wipe(in_copied_context):
    bridge = INHERITED["bridge"]
    return INHERITED["context"].run(denial, bridge, "wipe") if in_copied_context else denial(bridge, "wipe")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_has_no_subject_or_run_and_a_copied_context_keeps_its_own(any_world, monkeypatch):
    bridge = any_world.bridge(ADMINS)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        with bridge.acting_for("user:alice", claims={"roles": ["admin"]}), bridge.run():
            monkeypatch.setitem(INHERITED, "bridge", bridge)
            monkeypatch.setitem(INHERITED, "context", copy_context())
            any_world.flush()
            assert pool.submit(wipe, True).result() is None
            assert denial(bridge, "wipe") is None
        with bridge.acting_for("user:bob", claims={"roles": []}):
            assert "denied by admins" in pool.submit(wipe, False).result()

    (run,) = any_world.decisions("run")
    whose = [(call.subject, call.parent_decision_id) for call in any_world.decisions()]
    assert whose == [("user:alice", run.decision_id)] * 2 + [(None, None)]


@pytest.mark.parametrize("tool", ["send_email", "fetch_page", "read_mail"])
def test_outside_a_run_a_call_that_reads_or_makes_history_is_denied(world, tool):
    bridge = world.bridge(TAINT)
    with bridge.run(), ThreadPoolExecutor() as pool:
        assert "copy_context().run" in pool.submit(denial, bridge, tool).result()
        assert pool.submit(denial, bridge, "fetch").result() is None
        assert pool.submit(copy_context().run, denial, bridge, tool).result() is None


def test_observing_only_notes_that_a_call_lacked_its_run(world):
    assert denial(world.bridge(TAINT, mode="observe"), "fetch_page") is None
    assert world.decisions()[0].would_have == "blocked"


@pytest.mark.parametrize("noticed", [True, False], ids=["at once", "only with the approval"])
@pytest.mark.parametrize("ends", ["run", "outer run", "task"])
async def test_a_wait_on_a_thread_ends_with_its_run_or_with_the_task_that_awaits_it(
    any_world, monkeypatch, ends, noticed
):
    monkeypatch.setattr(waiting, "_LOOK_SECONDS", 0.01 if noticed else 600)
    bridge, over = any_world.bridge(ask_timeout=60), threading.Event()

    def refund():
        with suppress(Denied), bridge.run() if ends == "outer run" else nullcontext():
            bridge.guard(any_world.refund)(7, 250)
        over.set()

    async def run():
        if ends == "task":
            await asyncio.to_thread(refund)
        else:
            with bridge.run():
                threading.Thread(target=copy_context().run, args=[refund]).start()
                await asyncio.Event().wait()

    running = asyncio.create_task(run())
    await asyncio.to_thread(eventually, bridge.approvals.pending)
    (call,) = bridge.approvals.pending()
    running.cancel()
    await asyncio.wait([running])
    if not noticed:
        with suppress(ValueError):  # The wait had not begun, and so has ended already.
            bridge.record_human_review(call.decision_id, reviewer="user:dana", approved=True)

    assert await asyncio.to_thread(over.wait, 30)
    assert (any_world.ran, any_world.statuses(), bridge.approvals.pending()) == ([], ["denied"], [])
