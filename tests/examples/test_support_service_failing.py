"""The support service when things go wrong: the money moves once, and the ticket says so.

It runs in this process, with a real provider and Chromium. A worker that dies is a process of its own.
"""

import importlib
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import pytest
import pytest_asyncio
from playwright.async_api import expect

from spanseal import Denied

from support.browser import OVERFLOWING, phones
from support.openid import provider, sign_in, sign_in_on
from support.pages import words
from support.postgres import free_port
from support.provider import Provider, Refused
from support.serving import serving
from support.support_service import paid, settings
from support.waiting import until
from support.world import ROOT, run_program

PEOPLE = {"alice": {"name": "Alice", "roles": ["support"], "tenant": "acme"}}
FAILURE = Refused("The model is down.")
STOPPED = "The agent stopped before it had finished."
SMALL = ([("get_order", {"order": 42})], [("refund", {"order": 42, "amount": 30})])
LARGE = ([("get_order", {"order": 43})], [("refund", {"order": 43, "amount": 1200})])
DYING_WORKER = """
import asyncio, os, signal, sys
sys.path.insert(0, "support_service")
import bank, worker
pay = bank.pay
def pay_and_die(*payment):
    if sys.argv[1] == "after":
        pay(*payment)
    os.kill(os.getpid(), signal.SIGKILL)
bank.pay = pay_and_die
asyncio.run(worker.keep_working(asyncio.Event()))
"""
in_chromium = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module")
def peers():
    port = free_port()
    with provider({"support": [f"http://127.0.0.1:{port}/callback"]}, PEOPLE) as issuer, Provider() as model:
        yield SimpleNamespace(port=port, url=f"http://127.0.0.1:{port}", issuer=issuer, model=model)


class Service:
    """One worker, and Alice with a ticket open."""

    def __init__(self, world, peers, app, browser):
        self.world, self.url, self.model, self.app, self.browser = world, peers.url, peers.model, app, browser
        self.store, self.bridge, self._port, self._running = app.store, app.agent.bridge, peers.port, ExitStack()
        self.start()
        callback = sign_in(browser, browser.get(self.url).headers["location"], "alice")
        self.ticket = str(browser.get(callback, follow_redirects=True).url)

    def start(self):
        self._running.enter_context(serving(self.app.app, self._port))

    def stop(self):
        self._running.close()

    def form(self, text):
        return {"form": re.search(r'name="form" value="(\d+)"', self.browser.get(self.ticket).text)[1], "text": text}

    def say(self, text, *turns):
        self.model.play(*turns)
        assert self.browser.post(self.ticket, data=self.form(text)).status_code == 303

    def shown_with(self, text):
        return until(lambda: text in (shown := words(self.browser.get(self.ticket))) and shown)

    def settled(self):
        """The ticket's words, once it takes the next message."""
        return self.shown_with("Message Send")

    def ask_for_a_large_refund(self):
        self.say("Refund 1,200 on order 43", *LARGE)
        self.shown_with("Approvals still needed: 2.")

    def approve(self, *turns):
        """No webhook tells the service."""
        self.model.play(*turns)
        (call,) = self.bridge.approvals.pending()
        for name in ("user:dana", "user:lee"):
            self.bridge.record_human_review(call.decision_id, reviewer=name, approved=True)

    def payments(self):
        """Those of the bank, which must be the very ones that the ticket shows."""
        moved = [(order, cents) for _, order, cents in paid(self.world)]
        shown = re.findall(r"<li>(?!Not paid)(.*?)</li>", self.browser.get(self.ticket).text)
        assert shown == [f"Paid: {cents / 100:,.2f} on order {order}." for order, cents in moved]
        return moved


@pytest.fixture
def service(world, peers, monkeypatch):
    folder = shutil.copytree(ROOT / "examples" / "support_service", world.folder / "support_service")
    identity, policy = folder / "identity.yaml", (ROOT / "examples" / "payments.yaml").read_text()
    identity.write_text(identity.read_text().replace("https://login.example.com", peers.issuer))
    # Without the rule on business hours, so that it does not matter when the tests run.
    (world.folder / "payments.yaml").write_text(re.sub(r"when: >-\n.*\n.*getHours.*", "when: 'false'", policy))
    world.cli("keys", "init")
    (world.folder / "jwks.json").write_text(world.cli("keys", "jwks").stdout)
    monkeypatch.chdir(world.folder)
    monkeypatch.syspath_prepend(folder)
    for name, value in (world.environment() | settings(peers.url, peers.model)).items():
        monkeypatch.setenv(name, value)
    with httpx.Client(timeout=30) as browser:
        service = Service(world, peers, importlib.import_module("app"), browser)
        yield service
        service.stop()
    service.bridge.close()
    for module in folder.glob("*.py"):
        del sys.modules[module.stem]
    world.assert_verifies()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def new_phone():
    async with phones() as new_phone:
        yield new_phone


def test_a_model_that_fails_before_the_tool_pays_nothing_and_asking_again_pays_once(service):
    service.say("Refund 30 on order 42", SMALL[0], FAILURE)
    assert (f"You: Refund 30 on order 42 Service: {STOPPED}" in service.settled(), service.payments()) == (True, [])
    service.say("Try again", *SMALL, "Done.")
    assert ("Agent: Done." in service.settled(), service.payments()) == (True, [(42, 3000)])


def test_a_model_that_answers_with_nothing_does_not_leave_the_ticket_silent(service):
    service.say("Refund 30 on order 42", "")
    assert f"You: Refund 30 on order 42 Service: {STOPPED}" in service.settled()


def test_a_model_that_fails_after_the_tool_leaves_the_payment_shown_and_asking_again_pays_no_more(service):
    service.say("Refund 30 on order 42", *SMALL, FAILURE)
    assert (STOPPED in service.settled(), service.payments()) == (True, [(42, 3000)])
    service.say("Refund 30 on order 42", *SMALL, "It had been paid.")
    assert ("It had been paid." in service.settled(), service.payments()) == (True, [(42, 3000)])
    assert "Paid: 30.00 on order 42." in str(service.model.requests[0]["messages"])


def test_a_model_that_fails_after_an_approved_refund_is_not_told_that_it_was_denied(service):
    service.ask_for_a_large_refund()
    service.approve(FAILURE, "It was denied.")
    shown = service.settled()
    assert (STOPPED in shown, "denied" in shown, service.payments()) == (True, False, [(43, 120_000)])


def test_a_second_refund_can_follow_an_approved_one(service):
    service.ask_for_a_large_refund()
    service.approve(*SMALL, "Both are done.")
    assert ("Both are done." in service.settled(), service.payments()) == (True, [(43, 120_000), (42, 3000)])


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_payment_during_which_its_worker_dies_is_looked_up_by_another(world, service, skip_ahead, when):
    service.ask_for_a_large_refund()
    service.stop()
    service.approve("It was denied.")
    died = run_program("-c", DYING_WORKER, when, cwd=world.folder)
    assert (died.returncode, len(paid(world))) == (-signal.SIGKILL, when == "after"), died.stderr
    service.start()
    service.shown_with("Being paid: 1,200.00 on order 43.")

    skip_ahead(seconds=service.store.LEASE_SECONDS + 240)

    service.shown_with("Paid:" if when == "after" else "Not paid: 1,200.00 on order 43.")
    assert ("denied" in service.settled(), service.payments()) == (False, [(43, 120_000)] * (when == "after"))


def test_the_bank_refuses_a_request_that_went_round_the_gate(service, monkeypatch):
    bank, pay, refused = service.app.agent.bank, service.app.agent.bank.pay, []

    def pay_and_ask_for_more(warrant, order, amount):
        pay(warrant, order, amount)
        for request in ((None, order, amount), (warrant, order, 80), (warrant, 43, amount), (warrant, order, amount)):
            with pytest.raises(Denied) as denial:
                pay(*request)
            refused.append(re.search("no warrant|other arguments|used before", str(denial.value))[0])

    monkeypatch.setattr(bank, "pay", pay_and_ask_for_more)
    service.say("Refund 30 on order 42", *SMALL, "Done.")
    assert ("Done." in service.settled(), service.payments()) == (True, [(42, 3000)])
    assert refused == ["no warrant", "other arguments", "other arguments", "used before"]


def test_a_refund_that_never_reached_the_bank_can_be_asked_for_again(service, monkeypatch, skip_ahead):
    with monkeypatch.context() as patch:
        patch.setattr(service.app.agent.bank, "pay", Mock(side_effect=TimeoutError))
        service.say("Refund 30 on order 42", *SMALL, "It is on its way.")
        service.settled()
    skip_ahead(minutes=3)
    service.shown_with("Not paid: 30.00 on order 42.")
    service.say("Try again", *SMALL, "Done.")
    assert ("Done." in service.settled(), service.payments()) == (True, [(42, 3000)])


def test_a_payment_whose_receipt_is_lost_is_looked_up_and_made_once(service, monkeypatch, skip_ahead):
    bank, pay = service.app.agent.bank, service.app.agent.bank.pay

    def pay_and_time_out(*payment):
        monkeypatch.setattr(bank, "pay", pay)
        pay(*payment)
        raise TimeoutError

    monkeypatch.setattr(bank, "pay", pay_and_time_out)
    service.say("Refund 30 on order 42", *SMALL, "It is on its way.")
    assert "Being paid: 30.00 on order 42." in service.settled()
    assert "refresh" not in service.browser.get(service.ticket).text  # It would empty the form.
    skip_ahead(minutes=3)
    service.shown_with("Paid:")
    assert service.payments() == [(42, 3000)]


def test_a_form_that_is_sent_twice_at_once_and_again_later_is_one_message(service):
    service.model.play(*SMALL, "Done.", *SMALL, "Done again.")
    form = service.form("Refund 30 on order 42")
    with ThreadPoolExecutor() as pool:
        sent = list(pool.map(lambda _: service.browser.post(service.ticket, data=form), range(2)))
    service.settled()
    sent.append(service.browser.post(service.ticket, data=form))
    assert {response.status_code for response in sent} == {303}
    assert (service.settled().count("You:"), len(service.model.requests), service.payments()) == (1, 3, [(42, 3000)])


def test_only_whole_cents_are_paid_and_only_ones_own_orders_are_seen(service):
    refunds = [("refund", {"order": 42, "amount": amount}) for amount in (0.004, 0, 19.99)]
    service.say("Refund", [("get_order", {"order": order}) for order in (42, 44)], refunds, "Done.")
    assert ("Done." in service.settled(), service.payments()) == (True, [(42, 1999)])
    assert "globex" not in str(service.model.requests)


@in_chromium
async def test_send_is_tapped_twice_and_the_page_reloaded(service, new_phone):
    service.model.play(*SMALL, "Done.", *SMALL, "Done again.")
    phone = await new_phone()
    await phone.goto(service.ticket)
    await sign_in_on(phone, "alice")
    await phone.get_by_label("Message").fill("Refund 30 on order 42")
    await phone.get_by_role("button", name="Send").dblclick()
    await phone.get_by_text("You:").wait_for()
    await phone.reload()
    await expect(phone.get_by_text("Agent: Done.")).to_be_visible(timeout=30_000)
    await expect(phone.get_by_role("listitem")).to_have_text(["Paid: 30.00 on order 42."])
    assert (await phone.evaluate(OVERFLOWING), len(service.model.requests), service.payments()) == ([], 3, [(42, 3000)])
    await phone.get_by_role("link", name="New ticket").click()
    await expect(phone.get_by_role("link", name="Refund 30 on order 42")).to_be_visible()
    await phone.close()


@in_chromium
async def test_a_ticket_outlasts_its_sign_in_and_a_cancelled_one_is_explained(service, new_phone):
    service.ask_for_a_large_refund()
    phone = await new_phone()
    await phone.goto(service.ticket)
    await phone.get_by_role("link", name="Cancel").click()
    await expect(phone.get_by_role("alert")).to_have_text("Signing in failed or was cancelled.")
    await phone.get_by_role("link", name="Go on").click()
    await sign_in_on(phone, "alice")
    await expect(phone.get_by_role("status")).to_contain_text("still needed: 2")

    await phone.context.clear_cookies(name="session")  # As the browser does after an hour.
    service.approve("It is refunded.")

    await expect(phone.get_by_text("It is refunded.")).to_be_visible(timeout=30_000)
    assert (phone.url, service.payments()) == (service.ticket, [(43, 120_000)])
    await phone.context.clear_cookies(name="session")
    await phone.get_by_label("Message").fill("Thank you")
    await phone.keyboard.press("Enter")
    await expect(phone.locator("body")).to_contain_text("your message was not sent. You wrote: Thank you")
    await phone.close()
