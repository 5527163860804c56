import pytest_asyncio

from support.browser import phones


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def chromium():
    """One for all the tests that run in the session's loop."""
    async with phones() as new_page:
        yield new_page


@pytest_asyncio.fixture(loop_scope="session")
async def tab(chromium):
    page = await chromium()
    await page.set_viewport_size({"width": 1100, "height": 800})
    yield page
    await page.close()
