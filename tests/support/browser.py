"""Chromium as a small phone, which can reach only loopback."""

import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright

# Text that is wider or taller than its own button, and anything that reaches past the screen.
# It waits for the styles, and opens what is folded away while it looks: Chromium keeps no true layout of that.
OVERFLOWING = """async () => {
    if (document.readyState != "complete") await new Promise(loaded => addEventListener("load", loaded));
    const folded = document.querySelectorAll("details:not([open])");
    folded.forEach(each => each.open = true);
    const found = [...document.querySelectorAll("body *")].filter(element =>
        element.getBoundingClientRect().right > innerWidth + 0.5 || element.matches("button, .button") &&
        (element.scrollWidth > element.clientWidth || element.scrollHeight > element.clientHeight));
    folded.forEach(each => each.open = false);
    return found.map(element => element.outerHTML.slice(0, 80));
}"""


def installed_chromium():
    """The headless shell is Playwright's own choice: the same engine, with no toolbar to redraw for each page."""
    found = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    return found or pytest.skip("Chromium is not installed")


@asynccontextmanager
async def phones():
    """Yields a function that opens a page with cookies of its own."""
    chromium = installed_chromium()
    async with async_playwright() as playwright:
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
        browser = await playwright.chromium.launch(executable_path=chromium, args=[rules])
        yield lambda: browser.new_page(viewport={"width": 320, "height": 640})
        await browser.close()
