"""The pages in Chromium, on a small phone and by keyboard."""

import pytest
from playwright.async_api import expect

from spanseal.testing import call

from support.backends import viewer
from support.browser import OVERFLOWING, phones
from support.paused import Paused
from support.traces import ALTER_A_VERDICT, approved_refund, support_chat


@pytest.fixture
async def phone():
    async with phones() as new_phone:
        yield await new_phone()


async def test_every_page_fits_320_pixels_and_the_list_works_by_keyboard(world, phone):
    entry = await approved_refund(world)
    await support_chat(world)
    decision = f"/decisions/{entry.decision_id}"
    with viewer(world) as url:
        await phone.goto(url)
        await phone.keyboard.press("Tab")
        await expect(phone.get_by_role("link", name="Skip to the content")).to_be_in_viewport()
        for key in ("Enter", "Tab", *"Refund", "Enter"):
            await phone.keyboard.press(key)
        await phone.get_by_role("link", name="refund", exact=True).press("Enter")  # The suggestion.
        await expect(phone.locator("tbody tr")).to_have_count(2)
        await phone.get_by_role("link", name="Clear filters").press("Enter")
        await expect(phone.locator("tbody tr")).to_have_count(7)

        for path in ("/?before=9", decision, f"/traces/{entry.trace_id}", "/decisions/dec_0"):
            await phone.goto(url + path)
            assert await phone.evaluate(OVERFLOWING) == [], path
        world.sql(ALTER_A_VERDICT)
        await phone.goto(f"{url}/decisions/{world.decisions()[-2].decision_id}")
        await expect(phone.locator("h1")).to_have_text("Verification failed")
        assert await phone.evaluate(OVERFLOWING) == []


async def test_a_call_is_read_and_approved_by_keyboard_on_a_phone(world, phone):
    def send(to: str, body: str, options: dict) -> str:
        """Send a message."""
        return "Sent."

    nested = {"x" * 80: [[[[[[[[[[[[{"deep": 10**40}]]]]]]]]]]]]}
    proposed = call("send", to="\u202emoc.elpmaxe@bob", body="<b>Hi</b>" + "w" * 300, options=nested)
    paused = Paused(world, lambda agent, message="Go", **options: agent.run(message, **options))
    await paused.start(proposed, "default: ask", tools=[send])
    with viewer(world, "--inbox-as", "user:" + "dana" * 20) as url:
        await phone.goto(url)
        assert await phone.evaluate(OVERFLOWING) == []
        assert (await phone.get_by_placeholder("Id or trace link").bounding_box())["width"] > 150
        await phone.get_by_role("link", name="Inbox").click()
        await expect(phone.locator("h1")).to_have_text("Waiting for you")
        assert await phone.evaluate(OVERFLOWING) == []
        for key in ("Tab", "Enter", "Tab", "Enter"):
            await phone.keyboard.press(key)

        await expect(phone.locator("dt:has(:text-is('to')) + dd")).to_have_text("U+202Emoc.elpmaxe@bob")
        await expect(phone.locator("dt:has(:text-is('body')) + dd")).to_contain_text("<b>Hi</b>www")
        assert await phone.evaluate(OVERFLOWING) == []
        # Enter in the reason answers nothing.
        for key in ("Tab", "Enter", "Tab", "ArrowRight", "Tab", *"Fine", "Enter", "Tab"):
            await phone.keyboard.press(key)
        await expect(phone.get_by_role("button", name="Send answer")).to_be_focused()
        await phone.keyboard.press("Enter")
        await expect(phone.locator("h1")).to_have_text("This call is approved")
        await expect(phone.get_by_role("button")).to_have_count(0)  # Nothing for a second tap to hit.
        assert await phone.evaluate(OVERFLOWING) == []

    assert [review["reason"] for review in world.payloads(paused.id, "human_approved")] == ["Fine"]
    assert await paused.resume() == ["Sent."]
