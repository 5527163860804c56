"""The pages in Chromium, on a small phone and by keyboard."""

import shutil

import pytest
from playwright.async_api import async_playwright, expect

from support.backends import viewer
from support.traces import ALTER_A_VERDICT, approved_refund, support_chat

# Text that is wider or taller than its own button, and anything that reaches past the screen.
OVERFLOWING = """() => [...document.querySelectorAll("body *")].filter(element =>
    element.getBoundingClientRect().right > innerWidth + 0.5 || element.matches("button, .button") &&
    (element.scrollWidth > element.clientWidth || element.scrollHeight > element.clientHeight)
).map(element => element.outerHTML.slice(0, 80))"""


@pytest.fixture
async def phone():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    async with async_playwright() as playwright:
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = await playwright.chromium.launch(executable_path=chromium, args=[rules])
        yield await browser.new_page(viewport={"width": 320, "height": 640})
        await browser.close()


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
        await expect(phone.locator("tbody tr")).to_have_count(6)

        for path in ("/?before=9", decision, f"/traces/{entry.trace_id}", "/decisions/dec_0"):
            await phone.goto(url + path)
            assert await phone.evaluate(OVERFLOWING) == [], path
        world.sql(ALTER_A_VERDICT)
        await phone.goto(f"{url}/decisions/{world.decisions()[-2].decision_id}")
        await expect(phone.locator("h1")).to_have_text("Verification failed")
        assert await phone.evaluate(OVERFLOWING) == []
