"""The inbox with its sign-in, in Chromium and against a real OpenID provider."""

import asyncio
import re
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
import pytest_asyncio
from msgspec.structs import replace
from playwright.async_api import expect

from spanseal.approvals.desk import Desk
from spanseal.ledger.opening import open_writer
from spanseal.loopgrid.mirror import NoCore
from spanseal.policy.protocol import Identity, Ruling
from spanseal.testing import call
from spanseal.viewer.inbox.openid import OpenId
from spanseal.viewer.inbox.pages import Inbox

from support import adapters
from support.browser import OVERFLOWING, phones
from support.openid import SECRET, provider, sign_in_on
from support.pages import browse
from support.paused import Paused
from support.postgres import free_port
from support.serving import serving
from support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="module")

RULE = 'rules: [{id: large, tools: [refund], effect: ask, reviewers: ["user:*"], reason: It is large.}]'


@pytest.fixture(scope="module")
def site():
    """One provider and one port. Each test puts an inbox of its own behind it."""
    site, port = SimpleNamespace(), free_port()

    async def app(scope, receive, send):
        if scope["type"] == "http":
            await site.app(scope, receive, send)

    with (
        serving(app, port) as site.url,
        provider({"inbox": [f"{site.url}/approvals/callback"]}, {"dana": {"name": "Dana Ek"}}) as site.issuer,
    ):
        yield site


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def new_phone():
    async with phones() as new_phone:
        yield new_phone


@pytest_asyncio.fixture(loop_scope="module")
async def inbox(world, site, new_phone):
    """With Dana signed in on `phone`."""
    world.bridge(RULE)
    with closing(open_writer(world.location, lock_timeout=2)) as writer:

        def restart():
            door = OpenId(Identity(site.issuer, "inbox", f"{site.issuer}/jwks", prefix="user:"), site.url, SECRET)
            site.app = browse(world, inbox=Inbox(Desk(writer, NoCore(), None, lambda: None), door)).app

        async def ask(policy=RULE, **arguments):
            bridge = world.bridge(policy)
            with bridge.acting_for("user:alice"):
                await world.agent(bridge, call("refund", **{"order": 7, "amount": 250} | arguments)).run("Go")
            return world.decisions()[-1].decision_id

        restart()
        phone, url = await new_phone(), f"{site.url}/approvals"
        await phone.goto(url)
        await sign_in_on(phone, "dana")
        await expect(phone.locator("header")).to_contain_text("Dana Ek")
        yield SimpleNamespace(url=url, phone=phone, ask=ask, restart=restart)
        await phone.close()


async def send(phone, choice, reason=""):
    await phone.get_by_label(choice).check()
    await phone.get_by_label("Your reason").fill(reason)
    await phone.get_by_role("button", name="Send answer").click()


@pytest.mark.parametrize("when", ["after the session", "after a restart", "before a restart", "before closing"])
async def test_after_signing_out_the_provider_asks_the_next_person_who_they_are(inbox, time_machine, when):
    phone = inbox.phone
    if when == "after the session":
        time_machine.move_to(time.time() + 3700)
    if when == "after a restart":
        inbox.restart()
    await phone.get_by_role("button", name="Sign out").click()
    await expect(phone.locator("h1")).to_have_text("You are signed out")
    if when == "after the session":
        time_machine.move_to(time.time() - 3700)  # The provider's clock has not moved.
    if when == "before a restart":
        inbox.restart()
    if when == "before closing":
        for cookie in await phone.context.cookies(inbox.url):
            if cookie["expires"] == -1:
                await phone.context.clear_cookies(name=cookie["name"])

    await phone.goto(inbox.url)

    await sign_in_on(phone, "lee")
    await expect(phone.locator("footer")).to_contain_text("You answer as user:lee")
    inbox.restart()
    await phone.reload()  # Lee did not sign out, and so is not asked again.
    await expect(phone.locator("footer")).to_contain_text("You answer as user:lee")


async def test_clicks_that_were_meant_for_the_page_before_answer_nothing(world, inbox):
    phone, decision_id = inbox.phone, await inbox.ask()
    await phone.set_viewport_size({"width": 400, "height": 1200})
    await phone.goto(f"{inbox.url}/{decision_id}")
    controls = [
        await each.bounding_box() for each in await phone.locator("main :is(label, input, button):visible").all()
    ]
    assert len(controls) > 2
    for box in controls:
        await phone.goto(f"{inbox.url}/{decision_id}")
        for _ in range(2):
            await phone.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    await send(phone, "Reject", "On purpose.")
    await expect(phone.locator("h1")).to_have_text("This call was rejected by you")
    assert [review["reason"] for review in world.payloads(decision_id, "human_rejected")] == ["On purpose."]


async def test_a_form_still_works_after_its_owner_has_signed_in_again_in_another_tab(inbox):
    phone, decision_id = inbox.phone, await inbox.ask()
    await phone.goto(f"{inbox.url}/{decision_id}")
    async with phone.expect_popup() as opened:
        await phone.evaluate("url => { open(url) }", f"{inbox.url}/sign-in")
    await expect((await opened.value).locator("h1")).to_have_text("Waiting for you")
    await send(phone, "Approve")
    await expect(phone.locator("h1")).to_have_text("This call is approved")


async def test_a_rejection_that_comes_too_late_leads_to_taking_the_approval_back(world, inbox):
    phone, decision_id = inbox.phone, await inbox.ask(currency="EUR ❤\ufe0f 👩\u200d💻")
    await phone.goto(f"{inbox.url}/{decision_id}")
    await expect(phone.locator("mark, .alert")).to_have_count(0)
    world.cli("approvals", "approve", decision_id, "--reviewer", "user:lee")

    await send(phone, "Reject", "No receipt.")

    await expect(phone.get_by_role("alert")).to_contain_text("To stop it, take the approval back below.")
    await expect(phone.locator("main")).to_contain_text("EUR ❤\ufe0f")
    assert await phone.evaluate(OVERFLOWING) == []
    await phone.get_by_role("button", name="Take it back").click()
    await expect(phone.locator("h1")).to_have_text("The approval was taken back by you")
    await expect(phone.locator("dt:text('Taken back by') + dd q")).to_have_text("No receipt.")
    await phone.get_by_role("link", name="All your calls").click()
    await expect(phone.locator("h2:text('Your recent answers') + ul q")).to_have_text("No receipt.")
    assert await phone.evaluate(OVERFLOWING) == []


async def test_an_approval_that_expired_under_its_page_is_said_to_have_expired(inbox, time_machine):
    phone, decision_id = inbox.phone, await inbox.ask(RULE.replace("reason:", "expires: 5m, reason:"))
    await phone.goto(f"{inbox.url}/{decision_id}")
    await send(phone, "Approve")
    await phone.get_by_text("Take back the approval").click()
    time_machine.move_to(time.time() + 600)
    await phone.get_by_role("button", name="Take it back").click()
    await expect(phone.locator("h1")).to_have_text("This call has expired")


async def test_a_halted_call_that_waits_in_place_runs_once_the_halt_is_lifted_as_its_page_says(world, inbox):
    phone, refund = inbox.phone, adapters.call("refund", order=7, amount=250)
    running = asyncio.create_task(adapters.on_agentchat(world.bridge(RULE, ask_timeout=60), world.tools, refund))
    (waiting,) = await asyncio.to_thread(until, world.decisions)
    halt_id = world.cli_json("halt", "--reason", "Fraud")["decision_id"]
    await phone.goto(f"{inbox.url}/{waiting.decision_id}")

    await send(phone, "Approve")

    await asyncio.to_thread(until, lambda: world.payloads(waiting, "incident_flagged"))  # The halt has stopped it.
    await phone.reload()
    await expect(phone.locator("main")).to_contain_text("It can run once the halt is lifted")
    assert (running.done(), world.ran) == (False, [])
    world.cli("halt", "--lift", halt_id)
    assert await running == ["refunded 250.0"]
    await phone.reload()
    await expect(phone.locator("h1")).to_have_text("This call was approved, and has started")


async def test_a_call_that_was_refused_after_its_approval_says_why(world, inbox):
    paused = Paused(world, lambda agent, message="Go", **options: agent.run(message, **options))
    await paused.start(policy=RULE)
    await inbox.phone.goto(f"{inbox.url}/{paused.id}")
    await send(inbox.phone, "Approve")
    await expect(inbox.phone.locator("h1")).to_have_text("This call is approved")
    await paused.resume(policy="rules: [{id: closed, effect: deny, reason: Refunds have closed.}]")
    await inbox.phone.reload()
    await expect(inbox.phone.locator("main")).to_contain_text("no longer waits Refunds have closed. It will not run.")


async def test_an_answer_that_a_locked_ledger_lost_can_be_given_again(world, inbox):
    phone, decision_id = inbox.phone, await inbox.ask()
    await phone.goto(f"{inbox.url}/{decision_id}")
    world.flush()
    with closing(world.location.database(writable=True)) as database, database.transaction("write"):
        await send(phone, "Approve", "Receipt seen.")
        await expect(phone.locator("h1")).to_have_text("Your answer may not have been recorded")
    await expect(phone.locator("main")).to_contain_text("Receipt seen.")
    await phone.get_by_role("link", name="Open the call").click()
    await send(phone, "Approve")
    await expect(phone.locator("h1")).to_have_text("This call is approved")


async def test_rules_that_one_person_can_meet_together_do_not_read_as_their_sum(inbox):
    needs = inbox.phone.locator("dt:text('Needs') + dd")
    for others, told in (("user:*", "2 approvals"), ("user:d*", re.compile("In all, at least 2 approvals. One pers"))):
        second = f'approvals: 2}}, {{id: hours, tools: [refund], effect: ask, reviewers: ["{others}"]}}]'
        await inbox.phone.goto(f"{inbox.url}/{await inbox.ask(RULE.replace('reason: It is large.}]', second))}")
        await expect(needs).to_have_text(told)
    assert await inbox.phone.evaluate(OVERFLOWING) == []


async def test_signing_in_is_not_enough_to_read_or_answer_a_call_that_names_no_reviewers(world, inbox):
    phone, everyones = inbox.phone, await inbox.ask('default: ask\nreviewers: ["*"]')
    nobodys = await inbox.ask("default: ask", currency="CANARY")
    await phone.goto(inbox.url)
    await expect(phone.locator(".alert")).to_contain_text("nobody can answer here, because its policy names no rev")
    await expect(phone.get_by_role("listitem")).to_have_count(1)
    await phone.goto(f"{inbox.url}/{everyones}")
    await phone.locator("form.answer").evaluate("(form, url) => form.action = url", f"{inbox.url}/{nobodys}")

    await send(phone, "Approve")

    await expect(phone.locator("h1")).to_have_text("Nobody can answer this call here")
    assert ("CANARY" in await phone.content(), world.decisions()[-1].reviewer) == (False, None)
    await phone.goto(f"{inbox.url}/{everyones}")
    await send(phone, "Approve")
    await expect(phone.locator("h1")).to_have_text("This call is approved")


async def test_a_call_that_was_signed_as_open_to_anyone_stays_so(inbox, monkeypatch):
    terms = Ruling.terms
    monkeypatch.setattr(
        Ruling, "terms", lambda *given: replace(terms(*given), listed_only=False)
    )  # As version 2 signed.
    await inbox.phone.goto(f"{inbox.url}/{await inbox.ask('default: ask')}")
    await send(inbox.phone, "Approve")
    await expect(inbox.phone.locator("h1")).to_have_text("This call is approved")
