"""A real OpenID provider. It is `localhost` to browsers, and so another site than the inbox on 127.0.0.1."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest

from support.backends import fetch_when, program, running
from support.postgres import free_port
from support.world import ROOT

SECRET = "the-inbox's secret+/="
_PUBLIC = {"token_endpoint_auth_method": "none"}


@contextmanager
def provider(clients, people, subject_types=("public",)):
    """`clients` are redirect URIs by client id, and `people` claims by name. Yields the issuer.

    Each client has a twin, `public-ID`, that needs no secret.
    """
    folder, port = program("openid/installed").parent, free_port()
    if not (node := shutil.which("node")):
        pytest.skip("Node.js is not installed")
    registered = [{"client_id": name, "client_secret": SECRET, "redirect_uris": uris} for name, uris in clients.items()]
    registered += [each | {"client_id": f"public-{each['client_id']}"} | _PUBLIC for each in registered]
    settings = {"port": port, "clients": registered, "people": people, "subjectTypes": subject_types}
    command = [node, ROOT / "tests" / "peers" / "openid" / "provider.js", folder, json.dumps(settings)]
    with running(command):
        fetch_when(f"http://127.0.0.1:{port}/.well-known/openid-configuration", seconds=60)
        yield f"http://localhost:{port}"


def sign_in(browser, url, name):
    """Fills in the provider's forms with an httpx client. Returns the URL to which it then sends the browser."""
    issuer = url.partition("/auth")[0]
    while url.startswith(issuer):
        response = browser.get(url)
        if prompt := re.search(r'name="prompt" value="(\w+)"', response.text):
            response = browser.post(url, data={"prompt": prompt[1], "login": name, "password": "any"})
        assert response.is_redirect, response.text
        url = str(response.url.join(response.headers["location"]))
    return url


async def sign_in_on(page, name):
    """The same, in Chromium."""
    await page.locator("[name=login]").fill(name)
    await page.locator("[name=password]").fill("any")
    await page.get_by_role("button", name="Sign-in").click()
    await page.get_by_role("button", name="Continue").click()
