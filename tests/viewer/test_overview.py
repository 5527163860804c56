"""`spanseal stats` and the overview: their figures, and the calls that each figure leads to."""

import html
import re

import pytest
from agent_framework import chat_middleware
from playwright.async_api import expect

from spanseal import Denied
from spanseal.audit.reports import tally
from spanseal.audit.verifying import follower
from spanseal.ledger.records import Records
from spanseal.policy.protocol import Ruling
from spanseal.testing import call
from spanseal.viewer import reading

from support import released
from support.books import FEBRUARY, RETAINING
from support.browser import OVERFLOWING
from support.pages import browse, headline, links, words
from support.plain import denial
from support.serving import served
from support.traces import ALTER_A_VERDICT
from support.usage import usage
from support.waiting import until
from support.world import POLICY

WHOLE = """\
id: shop
rules:
  - {id: any, effect: allow}
  - {id: large, tools: [refund], when: args.amount > 100, effect: ask}
  - {id: no-deleting, tools: ["delete_*"], effect: deny}
  - {id: idle, tools: [wirte_file], effect: deny}
limits:
  - {id: twice, tools: [refund], per: workspace, max: 2}
  - {id: roomy, per: workspace, measure: tokens, max: 100000000}
results:
  - {id: 'secret "é%', tools: [read], when: "result == 'secret'", withhold: true}
  - {id: unseen, tools: [read], when: "result == 'other'", mark: other}
"""
PRICED = "default: allow\nprices: {scripted: {input: 2, output: 10}}\n"
HOSTILE = "delete_<img src=x>&tool=\u202e" + "w" * 80


def never_fired(found):
    return [each["rule"] for each in found["never_fired"]]


def counts(row):
    return {name: number for name, number in row.items() if number}


def check_links(pages, query=""):
    """Each linked number is the length of the list behind it. Returns how many different links there are."""
    page = pages.get(f"/overview{query}")
    assert headline(page) == (200, "Overview")
    found = set(re.findall(r'<a href="\./(\?[^"]*)"[^>]*>(?:<title>[^<]*: )?(\d+)<', page.text))
    assert {link: len(links(pages.get("/" + html.unescape(link)))) for link, _ in found} == {
        link: int(number) for link, number in found
    }
    return len(found)


def deferred(bridge, amount):
    """The id of the call, if it did not run."""
    try:
        with bridge.authorize("refund", {"amount": amount}, on_ask="defer"):
            return None
    except Denied as error:
        return error.decision_id


def busy_day(books):
    """Of four refunds that ask, one runs, one then meets a limit, one is rejected and one waits."""
    world, bridge = books.world, books.open(WHOLE).bridge
    asked = [deferred(bridge, amount) for amount in (200, 300, 400, 500)]
    for minutes, answer, decision_id in zip(("02", "30", "45"), ("approve", "approve", "reject"), asked, strict=False):
        books.on(f"2030-01-01T00:{minutes}:30")
        assert world.cli("approvals", answer, decision_id, "--reviewer", "user:dana").exit_code == 0
    assert (denial(bridge, "refund", amount=5), deferred(bridge, 200), deferred(bridge, 300)) == (None, None, asked[1])
    books.on("2030-01-01T09:00")
    for tool in ("delete_order", "delete_order", HOSTILE):
        books.call(tool)
    denial(bridge, "read", "secret")
    books.declare("blocked")
    denial(world.bridge(WHOLE, mode="observe"), "delete_user")
    denial(world.bridge(WHOLE, workspace_id="replay-0123abcd"), "delete_order")


def test_the_figures_of_a_day_and_the_calls_behind_them(any_books, monkeypatch):
    busy_day(any_books)
    world, found = any_books.world, any_books.world.cli_json("stats")

    assert (found["valid"], found["calls"], found["left_out_replayed"], found["step"]) == (True, 11, 1, "hour")
    assert [counts(row) for row in found["over_time"] if row["calls"]] == [
        {"start": "2030-01-01T00", "calls": 5, "allow": 1, "ask": 4},
        {"start": "2030-01-01T09", "calls": 6, "allow": 1, "deny": 4, "would_deny": 1},
    ]
    assert next(iter(found["by_tool"])) == "delete_order"
    assert counts(found["by_tool"]["delete_user"]) == {"calls": 1, "would_deny": 1}
    assert counts(found["by_agent"]["support"]) == {"calls": 4, "deny": 4}
    assert {rule: counts(row) for rule, row in found["by_rule"].items()} == {
        "no-deleting": {"fired": 4, "deny": 3, "would_deny": 1},
        "any": {"fired": 10, "allow": 2},
        "large": {"fired": 4, "ask": 4},
        "twice": {"fired": 1},
        'secret "é%': {"fired": 1},
    }
    assert never_fired(found) == ["idle", "roomy", "unseen"]
    assert found["unknown_rules"] == ["The rules of host cannot be known: the host gave its verdicts."]
    approvals = found["approvals"]
    assert [approvals[name] for name in ("asked", "approved", "rejected", "unanswered")] == [4, 2, 1, 1]
    assert (approvals["median_seconds"], approvals["longest_seconds"]) == pytest.approx((1830, 2730), abs=30)
    assert counts(approvals["waits"]) == {"1m to 10m": 1, "10m to 1h": 2}
    assert world.cli_json("stats", "--workspace", "replay-0123abcd")["calls"] == 1
    said = world.cli("stats").output
    assert ("WOULD DENY" in said, "idle" in said, "\u202e" in said) == (True, True, False)
    assert check_links(browse(world)) > 25

    monkeypatch.setattr(follower, "BATCH_EVENTS", 2)  # So each decision is forgotten, and read again.
    monkeypatch.setattr(follower, "MAX_REMEMBERED_DECISIONS", 0)
    assert world.cli_json("stats") == found


def test_log_finds_the_calls_on_whose_result_a_rule_fired(any_world):
    bridge = any_world.bridge(WHOLE)
    for result in ("secret", "plain"):
        denial(bridge, "read", result)
    denial(bridge, "unseen")
    found = any_world.cli_json("log", "--rule", 'secret "é%')
    assert found["decision_id"] == any_world.decisions()[0].decision_id
    assert 'No decision has the rule "unseen"' in any_world.cli("log", "--rule", "unseen").output


@pytest.mark.parametrize("query", ["rule_id=refund", "rule_id=запрет", "rule_id=1", "rule_id=%25", "only=model+calls"])
def test_a_search_reads_no_call_that_it_does_not_list(world, monkeypatch, query):
    denial(world.bridge(WHOLE), "refund", amount=5)
    read, events = [], Records.events
    monkeypatch.setattr(Records, "events", lambda self, entry: read.append(entry.tool) or events(self, entry))
    assert (links(browse(world).get(f"/?{query}")), "refund" in read) == ([], False)


def test_a_rule_that_never_fired_is_searched_for_once(world, monkeypatch):
    denial(world.bridge(WHOLE), "read")
    asked, entries = [], Records.entries
    monkeypatch.setattr(Records, "entries", lambda *given, **more: asked.append(given[1]) or entries(*given, **more))
    for said in (world.cli("log", "--rule", "idle").output, words(browse(world).get("/?rule_id=idle"))):
        assert 'No decision has the rule "idle"' in said
    assert sum(each.rule_id == "idle" for each in asked) == 2


def test_a_period_has_its_own_calls_and_the_rules_that_were_in_force_in_it(books):
    world = books.world
    books.open(POLICY + "  - {id: january, tools: [x], effect: deny}").call("get_order")
    books.on("2030-01-20")
    books.bridge = world.bridge(POLICY)
    for moment in ("2030-01-31T23:30", "2030-02-10", "2030-04-20"):
        books.on(moment)
        books.call("delete_order")
    books.call(bridge=world.bridge(POLICY, workspace_id="other"), tool="get_order")

    february = world.cli_json("stats", *FEBRUARY)
    assert (february["calls"], never_fired(february)) == (1, ["large-refund", "look-ups", "small-refund"])
    assert world.cli_json("stats", "--since", "2030-02-01T00:00+01:00", "--until", "2030-03-01")["calls"] == 2
    whole = world.cli_json("stats")
    assert [row["calls"] for row in whole["over_time"]] == [2, 1, 0, 2]
    assert [(each["rule"], each["workspaces"]) for each in whole["never_fired"]] == [
        ("january", ["default"]),
        ("large-refund", ["default", "other"]),
        ("small-refund", ["default", "other"]),
    ]
    assert "no-deleting" in never_fired(world.cli_json("stats", "--workspace", "other"))
    pages = browse(world)
    assert "calls 1 allow 0 ask 0 deny 1" in words(pages.get("/overview?from=2030-02-01&to=2030-04-19"))
    for query in ("", "?from=2030-01-02&to=2030-04-20", "?to=2030-02-10", "?workspace_id=other"):
        assert check_links(pages, query)
    for query in ("/overview?from=soon", "/overview?from=2030-02-02&to=2030-02-01", "/?hour=3"):
        assert pages.get(query).status_code == 400
    assert "no call in the workspace" in words(pages.get("/overview?workspace_id=othr"))
    assert world.cli("stats", "--workspace", "othr").exit_code == 2


async def test_tokens_count_once_and_an_unknown_cost_is_not_zero(world):
    await world.agent(world.bridge("default: allow"), ["Done.", usage(7, 1)], name="early").run("Go")
    world.flush()
    bridge = world.bridge(PRICED)
    helper = world.agent(bridge, ["Found.", usage(1_000_000, 100_000)], name="helper")
    script = [call("helper", task="Look"), usage(500_000)], ["Done.", usage(0, 50_000)]
    await world.agent(bridge, *script, tools=[helper.as_tool()], name="lead").run("Go")
    await world.agent(bridge, [call("get_order", order=1), usage(1_000_000)], "Done.", name="mute").run("Go")

    fields = ("model_calls", "input_tokens", "output_tokens", "cost", "known_cost")
    assert {name: [*map(row.get, fields)] for name, row in world.cli_json("stats")["by_agent"].items()} == {
        "early": [1, 7, 1, None, 0],
        "helper": [1, 1_000_000, 100_000, 3, 3],
        "lead": [2, 500_000, 50_000, 1.5, 1.5],
        "mute": [2, 1_000_000, 0, None, 2],
    }
    pages = browse(world)
    page = pages.get("/overview")
    assert all(text in words(page) for text in ("early cost unknown", "helper cost 3.00", "mute cost at least 2.00"))
    (link,) = links(page, r"(\?agent=lead[^\"]*)")
    assert links(pages.get("/" + html.unescape(link))) == [world.decisions("run", agent="lead")[0].decision_id]


@pytest.mark.parametrize(("answered_as", "cost"), [("scripted-2030-01-01", 2), ("scripted-mini", 1), ("other", 9)])
async def test_a_reply_costs_what_its_own_model_does(world, answered_as, cost):
    @chat_middleware
    async def routing(context, call_next):
        await call_next()
        context.result.model = answered_as

    prices = "{scripted: {input: 2, output: 0}, scripted-mini: {input: 1, output: 0}, '*': {input: 9, output: 0}}"
    agent = world.agent(world.bridge(f"prices: {prices}"), ["Done.", usage(1_000_000, 0)], name="lead")
    await agent.run("Go", middleware=[routing])
    assert world.cli_json("stats")["by_agent"]["lead"]["cost"] == cost


def test_calls_that_no_policy_judged_count_apart(world):
    bridge = world.bridge(None, require_scope=False)
    assert (world.cli("stats").exit_code, check_links(browse(world))) == (0, 0)
    denial(bridge, "refund")
    about = {"agent": {"id": "a"}, "model": {"name": "m"}, "authority": {"limit": 1}, "context": {"ticket": 7}}
    bridge.start_decision(decision_type="refund", proposed_action={"tool": "refund", "arguments": {}}, **about)
    found = world.cli_json("stats")
    assert [found[count] for count in ("calls", "allow", "ungoverned", "no_verdict")] == [2, 0, 1, 1]
    assert check_links(browse(world)) == 4


def test_the_rules_of_a_python_policy_are_said_to_be_unknown(world):
    class Code:
        def decide(self, _):
            return Ruling("deny", "mine", policy_id="coded")

    denial(world.bridge(Code()), "refund")
    assert world.cli_json("stats")["by_rule"]["mine"]["deny"] == 1
    for said in (world.cli("stats").output, words(browse(world).get("/overview"))):
        assert "The rules of coded cannot be known" in said


@pytest.mark.parametrize("edit", [ALTER_A_VERDICT, "UPDATE decisions SET tool = 'other'"])
def test_a_tampered_ledger_gives_no_figures(books, edit):
    books.open().call()
    books.world.sql(edit)
    result, found = books.world.cli("stats"), books.world.cli_json("stats")
    assert (result.exit_code, "Most denials" in result.output, found["valid"], "calls" in found) == (1, *[False] * 3)
    assert headline(browse(books.world).get("/overview")) == (409, "Verification failed")


def test_no_rule_is_taken_from_a_text_that_was_not_signed_for(books):
    world = books.open().world
    world.sql("UPDATE policy_texts SET source = ?", b"default: allow")
    assert (world.cli("stats").exit_code, browse(world).get("/overview").status_code) == (1, 409)
    world.sql("DELETE FROM policy_texts")
    assert "no readable text" in world.cli_json("stats")["unknown_rules"][0]


def test_the_overview_needs_the_token_and_stats_a_trusted_signer(books):
    world = books.open().world
    books.call()
    assert browse(world, token="correct-horse-battery").get("/overview").status_code == 401
    elsewhere = ("stats", "--ledger", world.ledger, "--keys", world.folder / "none")
    assert [world.cli(*elsewhere, *more, locate=False).exit_code for more in ([], ["--any-signer"])] == [2, 0]


def test_a_running_viewer_keeps_totals_and_counts_again_after_an_archive(any_books, monkeypatch):
    books, world = any_books.open(RETAINING), any_books.world
    books.months()
    monkeypatch.setattr(reading, "MAX_EVENTS_READ_BY_A_PAGE", 0)
    monkeypatch.setattr(reading, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(follower, "BATCH_EVENTS", 5)
    pages = browse(world)
    assert headline(pages.get("/overview")) == (200, "The log is still being read")
    with pages.site.reader.following():
        until(lambda: "calls 6 allow 3 ask 0 deny 3" in words(pages.get("/overview")))
        assert world.cli("archive", "--before", "2030-03-01", "-o", books.file()).exit_code == 0
        until(lambda: "calls 4 allow 3 ask 0 deny 1" in words(pages.get("/overview")))  # Retained refunds stay.
        assert check_links(pages)
    found = world.cli_json("stats")
    assert (found["calls"], never_fired(found)) == (4, ["large-refund", "look-ups"])
    assert ("were archived" in found["notes"][0], world.cli_json("stats", "--since", "2030-03-01")["notes"]) == (
        True,
        [],
    )


def test_an_erasure_changes_no_figure(books):
    books.open().months()
    before = books.world.cli_json("stats")
    assert books.world.cli("erase", "--subject", "user:alice", "--reason", "Asked").exit_code == 0
    assert books.world.cli_json("stats")["by_tool"] == before["by_tool"]


@pytest.mark.parametrize("version", released.VERSIONS)
def test_a_ledger_of_an_earlier_release_is_counted(world, time_machine, version):
    released.restore(world, version, time_machine)
    found = world.cli_json("stats")
    assert (found["calls"], bool(found["unknown_rules"]) or version > 1) == (len(world.decisions()), True)
    assert "recorded only the rule that decided" in found["notes"][-1]
    assert check_links(browse(world))


def test_made_up_names_cannot_fill_the_memory(world, monkeypatch):
    monkeypatch.setattr(tally, "MAX_KEYS", 6)
    bridge = world.bridge(POLICY)
    for n in range(5):
        denial(bridge, f"tool{n}")
    found = world.cli_json("stats")
    assert (found["deny"], len(found["by_tool"]), "by tool are incomplete" in found["notes"][0]) == (5, 3, True)


@pytest.mark.asyncio(loop_scope="session")
async def test_the_overview_fits_a_phone_and_a_column_leads_to_its_calls(books, tab):
    busy_day(books)
    await tab.set_viewport_size({"width": 320, "height": 640})
    with served(browse(books.world)) as url:
        await tab.goto(url)
        await tab.get_by_role("link", name="Overview").click()
        await expect(tab.locator("#tools")).to_contain_text("delete_<img src=x>&tool=\\u202e")
        assert (await tab.evaluate(OVERFLOWING), await tab.locator("script, img, [style]").count()) == ([], 0)
        await tab.locator(".chart rect.deny").click()
        await expect(tab.locator("tbody tr")).to_have_count(4)
