"""The package as users get it."""

import json
import shutil
import subprocess
import sys
import tomllib
import zipfile
from contextlib import suppress

import httpx
import pytest

from support.pages import answer, headline
from support.postgres import free_port
from support.tokens import ISSUER, VERIFIED, publish_keys, token
from support.waiting import until
from support.world import ROOT

APPROVE_WITH_TOKENS = """
import asyncio, sys
from agent_framework import Agent
from spanseal import Bridge, Denied, OidcToken
from spanseal.testing import ScriptedClient, call
import spanseal.viewer.inbox.openid

def refund(amount: float) -> str:
    return "Refunded."

async def main(bridge):
    agent = Agent(client=ScriptedClient([call("refund", amount=250)]), tools=[refund], middleware=bridge.middleware)
    with bridge.acting_for("user:alice"):
        (request,) = (await agent.run("Go", session=agent.create_session())).user_input_requests
    for token in sys.argv[1:]:
        try:
            await bridge.review(request, approved=True, reviewer=OidcToken(token))
        except Denied as refusal:
            print(refusal)
    print("approved by", *bridge.approvals.get(request.additional_properties["loopgrid.decision_id"]).approved_by)
    bridge.close()

asyncio.run(main(Bridge("policy.yaml")))
"""


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "uv", "build", "--wheel", "--python", sys.executable, "-o", folder, ROOT, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def install(folder, *requirements):
    """Into a new environment. Returns the folder of its programs."""
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    run(sys.executable, "-m", "uv", "pip", "install", "--python", "env", *requirements, cwd=folder)
    return folder / "env" / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed_outside_the_checkout(tmp_path, source, wheel):
    if source == "wheel":
        package = wheel
        with zipfile.ZipFile(wheel) as archive:
            assert "spanseal/py.typed" in archive.namelist()
    elif shutil.which("git") and (ROOT / ".git").exists():
        # A repository of the last commit alone, because an installer cannot fetch from a shallow clone.
        run("git", "archive", "--output", tmp_path / "head.zip", "HEAD", cwd=ROOT)
        shutil.unpack_archive(tmp_path / "head.zip", repository := tmp_path / "repository")
        author = ("-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
        for step in (["init"], ["add", "."], ["commit", "--message", "All"]):
            run("git", *author, *step, cwd=repository)
        package = f"git+{repository.as_uri()}"
    else:
        pytest.skip("git is missing, or this is no git checkout")
    spanseal = install(tmp_path, package) / "spanseal"

    output = run(spanseal, "demo", cwd=tmp_path)

    assert "Verified: 9 decisions and 30 events are intact." in output
    assert "denied" in run(spanseal, "log", "--tool", "delete_customer", cwd=tmp_path)


def test_the_demo_and_approvals_work_on_the_lowest_versions_that_are_allowed(tmp_path, wheel):
    programs = install(tmp_path, "--resolution", "lowest-direct", "--only-binary", ":all:", *requirements_of(wheel))
    spanseal, port = programs / "spanseal", free_port()
    assert "events are intact." in run(spanseal, "demo", cwd=tmp_path)
    waiting = json.loads(run(spanseal, "approvals", "list", "--json", cwd=tmp_path))["decision_id"]

    server = subprocess.Popen([spanseal, "serve", "--inbox-as", "user:dana", "--port", str(port)], cwd=tmp_path)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as pages:
            until(lambda: server.poll() is not None or is_up(pages))
            assert headline(answer(pages, pages.get(f"/approvals/{waiting}"), "approve"))[1] == "This call is approved"
            assert headline(pages.get(f"/decisions/{waiting}")) == (200, "This record is verified")
    finally:
        server.terminate()
        server.wait()

    publish_keys(tmp_path)
    (tmp_path / "policy.yaml").write_text(VERIFIED)
    said = run(programs / "python", "-c", APPROVE_WITH_TOKENS, token(iss=ISSUER[:-1]), token(), cwd=tmp_path)
    assert ["`iss` is not exactly" in said, "approved by user:dana" in said.splitlines()[-1]] == [True, True]
    run(spanseal, "verify", cwd=tmp_path)


def requirements_of(wheel):
    """Named beside the wheel, since only what is named counts as direct."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [wheel, *project["dependencies"], *project["optional-dependencies"]["inbox"]]


def is_up(pages):
    with suppress(httpx.ConnectError):
        return pages.get("/healthz").is_success
