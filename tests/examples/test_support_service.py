"""The support service as deployed: two workers, `watch` and the inbox, with a real provider, mail and Chromium."""

import re
import shutil
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
from playwright.async_api import expect

from support.backends import running
from support.browser import OVERFLOWING, phones
from support.mail import mail_server
from support.openid import provider, sign_in_on
from support.postgres import free_port
from support.provider import Provider
from support.support_service import paid, settings
from support.waiting import until
from support.world import ROOT

PEOPLE = {"alice": {"name": "Alice", "roles": ["support"], "tenant": "acme"}, "dana": {}, "lee": {}}


def listens(url):
    try:
        return httpx.get(f"{url}/healthz")
    except httpx.TransportError:
        return None


@pytest.fixture
def service(world):
    """People sign in at the first worker, and the webhook reaches the second."""
    shutil.copy(ROOT / "examples" / "payments.yaml", world.folder)
    folder = shutil.copytree(ROOT / "examples" / "support_service", world.folder / "support_service")
    first, second, inbox = urls = [f"http://127.0.0.1:{free_port()}" for _ in range(3)]
    identity = folder / "identity.yaml"
    assert world.cli("keys", "init").exit_code == 0
    (world.folder / "jwks.json").write_text(world.cli("keys", "jwks").stdout)
    with ExitStack() as stack:
        clients = {"support": [f"{first}/callback"], "spanseal-inbox": [f"{inbox}/approvals/callback"]}
        issuer, mail, model = map(stack.enter_context, (provider(clients, PEOPLE), mail_server(), Provider()))
        identity.write_text(identity.read_text().replace("https://login.example.com", issuer))
        env = world.environment() | settings(first, model)

        def start(*command):
            log = stack.enter_context((world.folder / f"{len([*world.folder.glob('*.log')])}.log").open("w"))
            options = {"cwd": world.folder, "env": env, "stdout": log, "stderr": log}
            return stack.enter_context(running([sys.executable, "-m", *command], **options))

        workers = [
            start("uvicorn", "app:app", "--app-dir", folder, "--port", httpx.URL(url).port) for url in (first, second)
        ]
        flags = ["--inbox", "--policy", identity, "--public-url", inbox, "--port", httpx.URL(inbox).port]
        start("spanseal", "serve", *flags)
        managers = mail.url.replace("managers@example.com", "dana@example.com,lee@example.com")
        flags = ["--notify", managers, "--webhook", f"{second}/webhook", "--public-url", inbox]
        start("spanseal", "watch", "--state", "watch.json", *flags)
        for url in urls:
            until(lambda url=url: listens(url))
        yield SimpleNamespace(url=first, second=second, workers=workers, mail=mail, model=model, issuer=issuer)


async def test_a_large_refund_waits_for_two_managers_and_is_paid_once_by_the_other_worker(world, service):
    service.model.play(
        [("get_order", {"order": 43})], [("refund", {"order": 43, "amount": 1375.25})], "It is refunded."
    )
    async with phones() as new_phone:
        alice = await new_phone()
        await alice.goto(service.url)
        await sign_in_on(alice, "alice")
        await alice.get_by_label("Message").fill("Refund order 43")
        await alice.keyboard.press("Enter")
        await expect(alice.get_by_role("status")).to_contain_text("still needed: 2", timeout=30_000)
        await alice.goto(alice.url.replace(service.url, service.second))
        service.workers[0].terminate()

        until(lambda: len(service.mail.messages) >= 2)
        mails = {message["To"]: message.get_content() for message in service.mail.messages[:2]}
        halt = world.cli_json("halt", "--tool", "refund", "--reason", "A drill")["decision_id"]
        for name, result in (("dana", "You approved this call"), ("lee", "This call is approved")):
            assert (paid(world), "1375.25" in mails[f"{name}@example.com"]) == ([], False)
            manager = await new_phone()
            await manager.goto(re.search(r"Open: (\S+)", mails[f"{name}@example.com"])[1])
            await sign_in_on(manager, name)
            await expect(manager.locator("main")).to_contain_text(re.compile(r"amount\s*1375.25.*Alice", re.DOTALL))
            assert await manager.evaluate(OVERFLOWING) == []
            await manager.get_by_label("Your reason").fill("It arrived broken.")
            await manager.get_by_label("Approve").check()
            await manager.get_by_role("button", name="Send answer").dblclick()
            await expect(manager.locator("h1")).to_have_text(result)

        until(lambda: "is put off until a halt" in logs(world))  # The halt does not lose the resume.
        assert (paid(world), world.cli("halt", "--lift", halt).exit_code) == ([], 0)
        await expect(alice.get_by_text("It is refunded.")).to_be_visible(timeout=30_000)

    _, refund = world.decisions()
    assert paid(world) == [(refund.decision_id, 43, 137_525)]
    assert re.findall(r"Worker (\d+) paid", logs(world)) == [str(service.workers[1].pid)]
    assert set(re.findall(r'/webhook HTTP/1.1" (\d+)', logs(world))) == {"204"}  # Else all later posts would wait.
    assert httpx.post(f"{service.second}/webhook", json={"type": "approval.approved"}).status_code == 401
    told = world.cli("verify", refund.decision_id, "--strict").stdout
    assert all(f"user:{name} approved it (verified by {service.issuer})" in told for name in ("dana", "lee"))
    assert (refund.subject, refund.status, b"1375.25" in world.stored_bytes()) == ("user:alice", "executed", False)
    world.assert_verifies()
    world.assert_bundle_verifies(world.export(refund))


def logs(world):
    return "".join(path.read_text() for path in world.folder.glob("*.log"))
