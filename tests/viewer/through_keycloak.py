"""`spanseal serve --inbox` and a real Keycloak, both set up as docs/inbox.md says. `make keycloak` runs this."""

import re
import sys

import httpx
import pytest
from playwright.async_api import expect

from support.backends import fetch_when, program, running
from support.browser import phones
from support.paused import Paused
from support.postgres import free_port
from support.world import ROOT

SECRET, PASSWORD = "the-inbox-secret", "a-password"


def person(name, *groups):
    """With the whole profile, which Keycloak would otherwise ask for at the first sign-in."""
    profile = {"firstName": name.title(), "lastName": "Ek", "email": f"{name}@example.com"}
    credentials = [{"type": "password", "value": PASSWORD}]
    return {"username": name, "enabled": True, "groups": groups, "credentials": credentials} | profile


@pytest.fixture
def inbox_url():
    return f"http://127.0.0.1:{free_port()}"


@pytest.fixture
def keycloak(inbox_url, tmp_path):
    """It is `localhost` to browsers, and so another site than the inbox."""
    port = free_port()
    command = [
        program("keycloak/bin/kc.sh"),
        "start-dev",
        "--db=dev-mem",
        "--http-host=127.0.0.1",
        f"--http-port={port}",
    ]
    command += ["--bootstrap-admin-username=admin", f"--bootstrap-admin-password={PASSWORD}"]
    groups = {"name": "groups", "protocol": "openid-connect", "protocolMapper": "oidc-group-membership-mapper"}
    groups["config"] = {"claim.name": "groups", "id.token.claim": "true", "full.path": "false"}
    client = {"clientId": "spanseal-inbox", "secret": SECRET, "protocolMappers": [groups]}
    client["redirectUris"] = [f"{inbox_url}/approvals/callback"]
    realm = {"realm": "acme", "enabled": True, "groups": [{"name": "managers"}], "clients": [client]}
    realm["users"] = [person("dana", "managers"), person("lee")]
    url = f"http://localhost:{port}"
    with (tmp_path / "keycloak.log").open("w") as log, running(command, stdout=log, stderr=log):
        fetch_when(f"{url}/realms/master", seconds=240)
        login = {"grant_type": "password", "client_id": "admin-cli", "username": "admin", "password": PASSWORD}
        token = httpx.post(f"{url}/realms/master/protocol/openid-connect/token", data=login, timeout=60).json()
        admin = {"Authorization": f"Bearer {token['access_token']}"}
        httpx.post(f"{url}/admin/realms", json=realm, headers=admin, timeout=60).raise_for_status()
        yield url


async def sign_in(page, name):
    if await page.locator("#reset-login").count():  # Keycloak still knows the last person, and offers their name.
        await page.locator("#reset-login").click()
    await page.locator("#username").fill(name)
    await page.locator("#password").fill(PASSWORD)
    await page.get_by_role("button", name="Sign In").click()
    await expect(page.locator("header")).to_contain_text(f"{name.title()} Ek")


async def test_of_two_people_who_sign_in_on_one_browser_only_the_manager_can_approve(world, keycloak, inbox_url):
    manual = (ROOT / "docs" / "inbox.md").read_text()
    policy = re.search(r"(?s)## Keycloak\n+```yaml\n(.*?)```", manual)[1].replace(
        "https://keycloak.example.com", keycloak
    )
    paused = Paused(world, lambda agent, message="Go", **options: agent.run(message, **options))
    await paused.start(policy=policy)
    serve = [sys.executable, "-m", "spanseal", "serve", "--inbox", "--policy", world.folder / "policy.yaml"]
    serve += ["--public-url", inbox_url, "--port", inbox_url.rpartition(":")[2]]

    with running(serve, env=world.environment() | {"SPANSEAL_OIDC_SECRET": SECRET}):
        fetch_when(f"{inbox_url}/approvals/style.css")
        async with phones() as new_phone:
            phone = await new_phone()
            await phone.goto(link := f"{inbox_url}/approvals/{paused.id}")
            await sign_in(phone, "lee")
            await expect(phone.locator("h1")).to_have_text("This call is not yours to answer")
            await phone.get_by_role("button", name="Sign out").click()
            await expect(phone.locator("h1")).to_have_text("You are signed out")

            await phone.goto(link)
            await sign_in(phone, "dana")
            await phone.get_by_label("Approve").check()
            await phone.get_by_role("button", name="Send answer").click()
            await expect(phone.locator("h1")).to_have_text("This call is approved")

    await paused.resume()
    (review,) = world.payloads(paused.id, "human_approved")
    assert (world.ran, review["assurance"]) == ([("refund", 7, 250, "USD")], "verified")
    world.assert_verifies()
