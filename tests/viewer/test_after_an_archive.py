"""The pages of a ledger whose old events have moved to a file."""

import pytest
from playwright.async_api import expect

from spanseal.audit.traces.backend import Backend
from spanseal.viewer import reading

from support.backends import Scripted
from support.books import RETAINING
from support.pages import browse, headline
from support.paused import Paused
from support.plain import denial
from support.serving import served
from support.traces import as_jaeger, jaeger_json, support_chat, trace_id
from support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="session")
FAILED = (409, "Verification failed")


def archive(world):
    assert world.cli("archive", "--before", "0s", "-o", world.folder / "old.zip").exit_code == 0


async def paid_refund(world, policy):
    paused = Paused(world, lambda agent, message="Go", **options: agent.run(message, **options))
    await paused.start(policy=policy)
    await paused.resume(await paused.approve())
    return world.decisions()[0]


@pytest.mark.parametrize("started", ["before the edit", "after the edit", "after the edit, on a long log"])
async def test_a_kept_refund_that_lost_its_payment_fails(any_world, tab, started, monkeypatch):
    world, entry = any_world, await paid_refund(any_world, RETAINING)
    archive(world)
    pages, path = browse(world), f"/decisions/{entry.decision_id}"
    assert headline(pages.get(path)) == (200, "This record is verified")
    if started != "after the edit":
        monkeypatch.setattr(reading, "MAX_EVENTS_READ_BY_A_PAGE", 0)
    if started == "before the edit":
        with pages.site.reader.following():
            until(lambda: pages.get("/healthz").json()["status"] == "ok")

    # The hashes stay, as for an event that was archived, so that every proof still holds.
    payment = f"FROM events WHERE decision = {entry.seq} AND body LIKE '%\"event_type\":\"tool\\_%' ESCAPE '\\'"
    world.sql(f"INSERT INTO archived_leaves SELECT seq, chain_hash, subtrees {payment}")
    assert len(world.sql(f"DELETE {payment} RETURNING seq")) == 2
    world.sql("UPDATE decisions SET status = 'pending' WHERE seq = ?", entry.seq)

    with pages.site.reader.following(), served(pages) as url:
        until(lambda: pages.get("/healthz").json()["status"] != "reading")
        await tab.goto(url + path)
        await expect(tab.locator("h1")).to_have_text("Verification failed")
        await expect(tab.locator("main")).not_to_contain_text("No run of it is recorded")
        assert headline(pages.get(f"{path}/bundle.zip")) == FAILED


async def test_part_of_a_removed_refund_cannot_be_put_back(world):
    entry = await paid_refund(world, RETAINING.replace("[refund], for", "[nothing], for"))
    events = world.sql("SELECT * FROM events WHERE decision = ? ORDER BY seq LIMIT 3", entry.seq)
    rows = world.sql("SELECT * FROM decisions WHERE seq = ?", entry.seq)
    archive(world)
    running = browse(world)
    with running.site.reader.following():
        until(lambda: running.site.reader._known.place.size)
    for table, row in [("decisions", rows[0]), *(("events", event) for event in events)]:
        world.sql(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", *row)
    world.sql("UPDATE decisions SET status = 'pending' WHERE seq = ?", entry.seq)

    assert [headline(pages.get(f"/decisions/{entry.decision_id}")) for pages in (running, browse(world))] == [
        FAILED
    ] * 2


@pytest.mark.parametrize("kept", [0, 1], ids=["in whole", "in part"])
async def test_a_trace_shows_what_is_left_and_names_the_archive(world, tab, kept):
    bridge = world.bridge(RETAINING)
    with world.provider.get_tracer("web").start_as_current_span("POST /chat") as span:
        for tool in ["get_order", "refund"][: 1 + kept]:
            with bridge.run("support"):
                assert denial(bridge, tool, order=7, amount=5) is None
    path, spans = f"/traces/{trace_id(span)}", jaeger_json(as_jaeger(world.spans()))
    archive(world)

    with Scripted() as backend:
        backend.serve(f"/api{path}", spans)
        for source in (None, Backend(backend.url)):
            with served(browse(world, source)) as url:
                assert (await tab.goto(url + path)).status == (200 if kept else 404)
                await expect(tab.locator("main")).to_contain_text("old.zip")
                await expect(tab.locator("main")).not_to_contain_text("holds no evidence")
                await expect(tab.locator(".decisions li", has_text="It ran and returned.")).to_have_count(kept)
        said = world.cli("verify", trace_id(span), "--backend", backend.url)
    assert (said.exit_code, "old.zip" in said.output, "It ran and returned." in said.output) == (2, True, bool(kept))


async def test_a_list_says_that_a_name_may_be_in_the_archive(world, tab):
    await support_chat(world)
    archive(world)
    with served(browse(world)) as url:
        await tab.goto(f"{url}/?subject=user:alice")
        shown = await tab.locator("main").inner_text()
    for said in (shown, world.cli("log", "--subject", "user:alice").stdout):
        assert ("No decision that is left in the ledger has" in said, "old.zip" in said) == (True, True)


async def test_a_deleted_call_cannot_be_passed_off_as_archived(world):
    await support_chat(world)
    archive(world)
    refund, _ = await support_chat(world)
    pages = browse(world)
    with pages.site.reader.following():
        until(lambda: pages.site.reader._known.place.size > refund.seq)
    world.sql("DELETE FROM decisions WHERE seq = ?", refund.seq)
    world.sql("INSERT INTO archived SELECT ?, max(last_seq) FROM archived", refund.decision_id)

    assert headline(pages.get(f"/decisions/{refund.decision_id}")) == FAILED
