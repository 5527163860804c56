"""The viewer in this process, and what its pages say."""

import html
import re

from starlette.testclient import TestClient

from spanseal.cli.serve import following_trust
from spanseal.ledger.keyring import Keyring
from spanseal.viewer.app import create_app
from spanseal.viewer.pages import Site


def browse(world, jaeger=None, key_files=(), **guards):
    world.flush()
    site = Site(world.location, following_trust(world.location, key_files, ()), Keyring(world.keys), jaeger)
    pages = TestClient(create_app(site, **guards), base_url="http://localhost", follow_redirects=False)
    pages.site = site
    return pages


def headline(response):
    return response.status_code, re.search("<h1>(.*)</h1>", response.text)[1]


def links(response, pattern=r"decisions/(dec_\w+)"):
    return list(dict.fromkeys(re.findall(f'href="[./]*{pattern}"', response.text)))


def words(response):
    """The page's text, on one line."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", response.text)).split())


def buttons(response):
    """The answers that a page of the inbox offers."""
    return re.findall(r'name="answer" value="(\w+)"', response.text)


def answer(client, page, choice, reason=""):
    """Sends the form of a call's page."""
    key = re.search(r'name="key" value="(.*?)"', page.text)[1]
    form = {"key": key, "answer": choice, "reason": reason}
    return client.post(str(page.url), data=form, headers={"Sec-Fetch-Site": "same-origin"}, follow_redirects=True)
