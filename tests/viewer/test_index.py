"""Finding decisions, on the viewer's list and with `log`."""

import html
import json
import re

import pytest

from spanseal.testing import call
from spanseal.viewer import index

from support.pages import browse, links, words
from support.traces import approved_refund, support_chat


def logged(world, *flags):
    return [json.loads(line)["decision_id"] for line in world.cli("log", "--json", *flags).stdout.splitlines()]


async def test_calls_are_found_by_verdict_rule_reviewer_and_what_observing_would_have_done(any_world):
    approved = await approved_refund(any_world)
    _, denied = await support_chat(any_world)
    any_world.close()
    _, observed = await support_chat(any_world, any_world.bridge(mode="observe"))
    pages = browse(any_world)

    for field, flag, value, entries in [
        ("verdict", "--verdict", "deny", [denied]),
        ("verdict", "--verdict", "human_approval_required", [approved]),
        ("would_have", "--would-have", "deny", [observed]),
        ("rule_id", "--rule", "no-deleting", [denied, observed]),
        ("reviewer", "--reviewer", "user:dana", [approved]),
        ("reviewer", "--reviewer", "*", [approved]),
        ("agent", "--agent", "billing", []),
    ]:
        ids = [entry.decision_id for entry in entries]
        assert links(pages.get("/", params={field: value}))[::-1] == logged(any_world, flag, value) == ids
    assert "executed ask large-refund user:dana user:alice" in words(pages.get("/"))
    assert "executed would deny no-deleting user:alice" in words(pages.get("/"))
    table = " ".join(any_world.cli("log").stdout.split())
    assert ("ask - large-refund user:dana" in table, "- deny no-deleting -" in table) == (True, True)


@pytest.mark.parametrize("typed", ["alice", "User:alice", "user:alice ", "user:\u00a0alice"])
async def test_a_name_that_is_nearly_right_leads_to_the_right_one(any_world, typed):
    refund, _ = await support_chat(any_world)
    pages = browse(any_world)

    page = pages.get("/", params={"subject": typed, "tool": "refund"})

    (suggestion,) = links(page, r'(\?[^"]*)')
    assert ("No decision has the subject" in page.text, "has the tool" in page.text) == (True, False)
    assert links(pages.get(f"/{html.unescape(suggestion)}")) == [refund.decision_id]
    assert 'Did you mean "user:alice"?' in any_world.cli("log", "--subject", typed).stdout
    as_json = any_world.cli("log", "--json", "--subject", typed)
    assert (as_json.stdout, "user:alice" in as_json.stderr) == ("", True)


async def test_reversed_dates_and_unknown_choices_are_named(world):
    await support_chat(world)
    pages = browse(world)
    assert "ends before it begins" in pages.get("/?from=2030-01-02&to=2030-01-01").text
    assert "ends before it begins" in world.cli("log", "--since", "1h", "--until", "2h").stdout
    assert '"Denied" is not a value of status.' in words(pages.get("/?status=Denied"))


async def test_newer_retraces_the_pages_that_older_led_through(any_world, monkeypatch):
    monkeypatch.setattr(index, "PAGE_ROWS", 2)
    await any_world.agent(any_world.bridge(), [call("get_order", order=n) for n in range(7)], "Done.").run("Go")
    pages = browse(any_world)

    def walk(page, direction):
        link = re.search(f'rel="{direction}" href="./([^"]*)"', page.text)
        return [page, *(walk(pages.get(f"/{html.unescape(link[1])}"), direction) if link else ())]

    down = walk(pages.get("/?tool=get_order"), "next")
    assert [len(links(page)) for page in down] == [2, 2, 2, 1]
    assert [*map(links, walk(down[-1], "prev"))] == [*map(links, reversed(down))]
