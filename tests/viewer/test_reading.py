"""What the viewer knows from following the log."""

import httpx
import pytest

from spanseal.audit.verifying import follower
from spanseal.testing import call
from spanseal.viewer import reading

from support.backends import viewer
from support.pages import browse, headline, links, words
from support.traces import ALTER_A_VERDICT, approved_refund, back_up, support_chat
from support.waiting import until

FAILED = (409, "Verification failed")


@pytest.fixture
def long_log(monkeypatch):
    """Any log is then too long for a page to read by itself."""
    monkeypatch.setattr(reading, "MAX_EVENTS_READ_BY_A_PAGE", 0)
    monkeypatch.setattr(reading, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(reading, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(follower, "BATCH_EVENTS", 3)


def health(pages):
    return pages.get("/healthz").json()["status"]


def hide_the_payment(world, entry, how):
    """Leaves the index as it was while the call waited."""
    world.sql(f"{how} WHERE decision = ? AND seq > ?", entry.seq, entry.seq + 1)
    world.sql("UPDATE decisions SET status = 'pending', reviewer = NULL WHERE seq = ?", entry.seq)
    world.sql("DELETE FROM traces WHERE decision = ? AND trace_id != ?", entry.seq, entry.trace_id)


def pages_of(entry):
    decision = f"/decisions/{entry.decision_id}"
    return [decision, f"{decision}/bundle.zip", f"/decisions/{entry.parent_decision_id}", f"/traces/{entry.trace_id}"]


@pytest.mark.parametrize("how", ["DELETE FROM events", "UPDATE events SET decision = 0"])
async def test_events_that_were_hidden_before_it_started_fail_the_pages(world, how):
    entry = await approved_refund(world)
    await support_chat(world)
    hide_the_payment(world, entry, how)
    pages = browse(world)
    assert [headline(pages.get(path)) for path in pages_of(entry)] == [FAILED] * 4
    index = pages.get("/")
    assert (headline(index)[1], entry.decision_id in links(index)) == (FAILED[1], True)


async def test_events_that_are_hidden_after_it_read_them_fail_the_pages(any_world, long_log):
    entry = await approved_refund(any_world)
    other, _ = await support_chat(any_world)
    pages = browse(any_world)
    with pages.site.reader.following():
        until(lambda: health(pages) == "ok")
        hide_the_payment(any_world, entry, "UPDATE events SET decision = 0")

        assert [headline(pages.get(path)) for path in pages_of(entry)] == [FAILED] * 4
        assert "its later events were removed or moved" in words(pages.get(pages_of(entry)[0]))
        assert headline(pages.get(pages_of(other)[0])) == (200, "This record is verified")


async def test_until_the_log_is_read_no_page_says_verified_and_no_bundle_is_signed(world, long_log):
    entry = await approved_refund(world)
    pages, (decision, bundle, _, trace) = browse(world), pages_of(entry)
    size = world.cli_json("verify")["events"]

    for path in ("/", decision, trace):
        page = pages.get(path)
        assert (f"has read 0 of the log's {size} events" in words(page), "result good" in page.text) == (True, False)
    assert (health(pages), pages.get(bundle).status_code) == ("reading", 503)
    assert bundle not in pages.get(decision).text

    with pages.site.reader.following():
        until(lambda: health(pages) == "ok")
    assert (headline(pages.get(decision))[1], pages.get(bundle).status_code) == ("This record is verified", 200)


async def test_damage_that_stops_the_reading_fails_every_page_until_it_is_mended(world, long_log):
    _, denied = await support_chat(world)
    world.sql(ALTER_A_VERDICT)
    pages = browse(world)
    with pages.site.reader.following():
        until(lambda: health(pages) == "failed")
        assert (headline(pages.get(pages_of(denied)[0])), pages.get("/healthz").status_code) == (FAILED, 503)
        world.sql("UPDATE events SET body = replace(body, 'other-refund', 'small-refund')")
        until(lambda: health(pages) == "ok")


async def test_a_restore_fails_a_running_viewer_and_a_new_one_says_what_it_cannot_know(world, long_log):
    await world.agent(world.bridge(), call("refund", order=7, amount=250)).run("Go")
    decision_id = world.decisions()[0].decision_id
    restore = back_up(world)
    await support_chat(world)
    pages = browse(world)
    with pages.site.reader.following():
        until(lambda: health(pages) == "ok")
    restore()

    assert headline(pages.get(f"/decisions/{decision_id}")) == FAILED
    said = words(browse(world).get(f"/decisions/{decision_id}"))
    assert ("Only a later trace or checkpoint can rule one out." in said, "spanseal verify" in said) == (True, False)


async def test_a_viewer_that_trusts_only_the_newest_key_still_reads_the_whole_log(world):
    await support_chat(world)
    retired = {path.read_bytes() for path in world.keys.glob("*.pem")}
    world.cli("keys", "rotate")
    refund, _ = await support_chat(world)
    world.close()
    for path in world.keys.glob("*.pem"):
        if path.read_bytes() in retired:
            path.unlink()
    assert world.cli("verify").exit_code == 1
    assert headline(browse(world).get(pages_of(refund)[0])) == (200, "This record is verified")


async def test_serve_follows_the_log_and_answers_probes_that_have_no_name_or_token(world):
    entry = await approved_refund(world)
    world.close()
    with viewer(world, SPANSEAL_VIEWER_TOKEN="correct-horse-battery") as url:

        def probe():
            response = httpx.get(f"{url}/healthz", headers={"Host": "pod.example"})
            return response.status_code, response.json()

        assert probe() == (200, {"status": "ok"})
        world.sql("UPDATE head SET size = size - 1")
        assert probe() == (503, {"status": "failed"})
        (world.folder / "evidence.db").unlink()
        assert probe() == (503, {"status": "unavailable"})
        assert httpx.get(f"{url}/decisions/{entry.decision_id}").status_code == 401


async def test_a_byte_that_is_not_utf_8_is_a_failure_that_quotes_nothing(world):
    refund, _ = await support_chat(world)
    world.sql("UPDATE events SET body = replace(body, 'small-refund', CAST(x'ff' AS TEXT))")

    assert headline(browse(world).get(pages_of(refund)[0])) == FAILED
    for command in (["verify"], ["verify", refund.decision_id], ["show", refund.decision_id], ["watch", "--once"]):
        result = world.cli(*command)
        assert (result.exit_code, "was altered" in result.output, "policy_id" in result.output) == (1, True, False)


async def test_the_wrong_keys_get_advice_about_keys(make_world):
    world, other = make_world(), make_world()
    refund, _ = await support_chat(world)
    await support_chat(other)
    (needed,) = world.cli_json("verify")["signers"]
    other.location = type(world.location).of(world.ledger, other.keys)

    said = words(browse(other).get(pages_of(refund)[0]))

    assert (f"It needs the public key {needed}." in said, "how far the damage" in said) == (True, False)
    for command in (["verify"], ["watch", "--once"]):
        result = world.cli(*command, "--ledger", world.ledger, "--keys", other.keys, locate=False)
        assert (result.exit_code, needed in result.output, "--keys" in result.output) == (1, True, True)
        assert "damage" not in result.output
