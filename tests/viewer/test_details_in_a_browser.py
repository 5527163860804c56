"""Keys, the search box, links and layout, in Chromium."""

import base64
import json
import shutil
from urllib.parse import quote

import pytest
from playwright.async_api import expect

from spanseal.audit.traces.backend import Backend

from support.backends import Scripted
from support.pages import browse
from support.paused import Paused
from support.plain import denial
from support.serving import open_report, served
from support.traces import approved_refund, support_chat
from support.world import ALLOW_ALL, POLICY

pytestmark = pytest.mark.asyncio(loop_scope="session")

# Each word of these elements that lies on more than one line.
BROKEN_WORDS = """elements => elements.flatMap(element => {
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), broken = [];
    while (walker.nextNode()) for (const word of walker.currentNode.data.matchAll(/\\S+/g)) {
        const range = new Range();
        range.setStart(walker.currentNode, word.index);
        range.setEnd(walker.currentNode, word.index + word[0].length);
        if (range.getClientRects().length > 1) broken.push(word[0]);
    }
    return broken;
})"""


def waiting(world):
    return Paused(world, lambda agent, message="Go", **options: agent.run(message, **options))


async def test_a_key_that_was_given_stays_trusted_after_a_rotation(world, tab):
    old, _ = await support_chat(world)
    given = world.keys / "public-key.pem"
    copy = shutil.copy(given, world.folder / "copy.pem")
    following, fixed = (browse(world, key_files=[path]) for path in (given, copy))
    with served(following) as url, served(fixed) as other:
        assert world.cli("keys", "rotate").exit_code == 0
        new, _ = await support_chat(world)
        for entry in (old, new):
            await tab.goto(f"{url}/decisions/{entry.decision_id}")
            await expect(tab.locator("h1")).to_have_text("This record is verified")

        (key_id,) = world.cli_json("verify", new.decision_id)["signers"]
        for path in ("/", f"/decisions/{old.decision_id}", f"/decisions/{new.decision_id}"):
            await tab.goto(other + path)
            await expect(tab.locator(".result.warn")).to_contain_text(f"It needs the public key {key_id}.")
            await expect(tab.locator(".bad, .good, :text('damage'), :text('failed'):not(option)")).to_have_count(0)


async def test_a_waiting_call_needs_no_key_but_its_own_although_an_older_one_signed_a_halt(world, tab):
    world.bridge().close()
    halt_id = world.cli_json("halt", "--reason", "Fraud", "--subject", "user:bob")["decision_id"]
    assert world.cli("keys", "rotate").exit_code == 0
    await (paused := waiting(world)).start()
    newest = world.keys / "public-key.pem"

    verified = world.cli_json("verify", paused.id, "--key", newest)

    assert (verified["valid"], len(verified.get("signers", ()))) == (True, 1), verified
    with served(browse(world, key_files=[newest])) as url:
        await tab.goto(f"{url}/decisions/{paused.id}")
        await expect(tab.locator("h1")).to_have_text("This record is verified")
    world.sql("UPDATE decisions SET agent = 'other' WHERE decision_id = ?", halt_id)
    assert world.cli("verify", paused.id, "--key", newest).exit_code == 1


async def test_the_search_box_takes_each_link_that_verify_takes(world, tab):
    refund, _ = await support_chat(world)
    trace, host = refund.trace_id, "https://traces.example"
    panes = json.dumps({"a": {"datasource": "tempo", "queries": [{"query": trace, "datasource": {"uid": "tempo"}}]}})
    links = [
        f"{host}/trace/{quote(base64.b64encode(bytes.fromhex(trace)), safe='')}",
        f"{host}/#/experiments/1/traces?selectedEvaluationId=tr-{trace}",
        f"{host}/traces/detail/{trace}",
        f"{host}/explore?panes={quote(panes)}",
        f"{host}/zipkin/traces/{trace}",
    ]
    with served(browse(world)) as url:
        await tab.goto(url)
        for link in [*links, f"{url}/traces/{trace}", f" {trace} "]:
            assert link not in links or Backend.from_link(link)[1] == trace
            await tab.get_by_placeholder("Id or trace link").fill(link)
            async with tab.expect_navigation():
                await tab.get_by_role("button", name="Open").click()
            assert tab.url == f"{url}/traces/{trace}", link


async def test_any_kind_lists_halts_and_policies_too(world, tab):
    await support_chat(world)
    world.cli("halt", "--lift", world.cli_json("halt", "--reason", "Fraud")["decision_id"])
    with served(browse(world)) as url:
        await tab.goto(url)
        await tab.get_by_label("Kind").select_option(label="any")
        await tab.get_by_role("button", name="Filter").click()
        names = ["Lifting of a halt", "Halt", "delete_order", "refund", "support", "Policy"]
        await expect(tab.locator("tbody td:first-child a")).to_have_text(names)


async def test_resumed_calls_and_lifted_halts_are_links_and_ids_in_a_reason_are_not(world, tab):
    entry = await approved_refund(world)
    halt_id = world.cli_json("halt", "--reason", "Fraud")["decision_id"]
    lift = world.cli_json("halt", "--lift", halt_id, "--reason", f"See {entry.decision_id}")["decision_id"]
    with served(browse(world)) as url:
        for start, named in [(world.decisions("run")[-1].decision_id, entry.decision_id), (lift, halt_id)]:
            await tab.goto(f"{url}/decisions/{start}")
            await expect(tab.locator(".timeline a")).to_have_text([named])
            await tab.locator(".timeline a").click()
            await expect(tab).to_have_url(f"{url}/decisions/{named}")


async def test_the_first_of_two_approvals_has_the_colour_of_the_second(world, tab):
    paused = waiting(world)
    await paused.start(policy=POLICY.replace('["user:dana"]', '["user:*"], approvals: 2'))
    for name in ("user:dana", "user:erin"):
        await paused.approve(reviewer=name)
    with served(browse(world)) as url:
        await tab.goto(f"{url}/decisions/{paused.id}")
        dots = "steps => steps.map(step => getComputedStyle(step, '::before').backgroundColor)"
        _, asked, first, second = await tab.locator(".timeline li").evaluate_all(dots)
    assert first == second != asked


async def test_long_names_break_no_heading_and_no_amount(world, tab):
    tool, subject = "refund_" * 12, "user:" + "0123456789abcdef" * 5
    bridge = world.bridge(ALLOW_ALL + 'retain: [{tools: ["*"], for: 1d}]')
    with bridge.acting_for(subject):
        denial(bridge, tool, amount_in_minor_units=1234567890.25, note="x" * 200, to=subject)
    with served(browse(world)) as url:
        await tab.goto(url)
        assert await tab.locator("th, .badge, [data-label=Verdict]").evaluate_all(BROKEN_WORDS) == []
    await open_report(tab, world, "--disclose")
    amount = tab.locator("#calls td", has_text="1234567890.25")
    await expect(amount).to_have_count(1)
    assert await tab.locator("th, dt, dd").or_(amount).evaluate_all(BROKEN_WORDS) == []


@pytest.mark.parametrize("answer", ['{"data": []}', '{"batches": []}'])
async def test_an_empty_answer_is_not_called_an_outage(world, tab, answer):
    await support_chat(world)
    with Scripted() as backend, served(browse(world, Backend(backend.url))) as url:
        backend.serve(f"/api/traces/{'a' * 32}", answer)
        assert (await tab.goto(f"{url}/traces/{'a' * 32}")).status == 404
        await expect(tab.locator("main")).to_contain_text("has no spans of the trace")


async def test_a_reports_totals_have_different_names(world, tab):
    paused = waiting(world)
    await paused.start()
    answer = await paused.approve()
    for _ in range(2):
        await paused.resume(answer)
    await open_report(tab, world)
    await expect(tab.locator(".totals div", has_text="Refused").locator("dd")).to_have_text("0")
    await expect(tab.get_by_role("row", name="Met a refusal").locator(".count")).to_have_text("1")
    await expect(tab.locator("h3, th:first-child").filter(has_text="Refused")).to_have_count(0)
