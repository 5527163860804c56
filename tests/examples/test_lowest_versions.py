"""The lowest versions that pyproject.toml allows, which `make backends` installs."""

import json
import re
import subprocess

import httpx

from support import tokens
from support.backends import program, run_with, running
from support.pages import answer, headline
from support.world import ROOT

APPROVAL = """
import asyncio, sys
from agent_framework import Agent, AgentSession
from spanseal import Bridge, Denied, OidcToken
from spanseal.testing import ScriptedClient, call

def refund(order: int, amount: float) -> str:
    print("Refunded", amount)
    return "paid"

async def main(bridge):
    script, session = [call("refund", order=7, amount=250), "Done."], AgentSession()
    agent = Agent(ScriptedClient(script), name="support", tools=[refund], middleware=bridge.middleware)
    with bridge.acting_for("user:alice"):
        (request,) = (await agent.run("Go", session=session)).user_input_requests
        for token in sys.argv[1:]:
            try:
                answer = await bridge.review(request, approved=True, reviewer=OidcToken(token))
            except Denied as refusal:
                print("Refused:", refusal)
        await agent.run(answer, session=session)

with Bridge("policy.yaml") as bridge:
    asyncio.run(main(bridge))
"""


def python_of(environment):
    return program(f"{environment}/installed").parent / "bin" / "python"


def run(environment, world, *arguments):
    result = run_with(python_of(environment), world, *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_an_approval_with_a_reviewers_token_runs_and_verifies(make_world, postgres_server):
    world = make_world(postgres_server.new_database())
    world.policy(tokens.VERIFIED)
    tokens.publish_keys(world.folder)
    wrong = (tokens.token(iss=tokens.ISSUER[:-1]), tokens.token(aud="other"), tokens.token(tokens.OTHER_KEY))

    *refusals, last = run("lowest", world, "-c", APPROVAL, *wrong, tokens.token()).splitlines()

    assert ([line.partition(":")[0] for line in refusals], last) == (["Refused"] * 3, "Refunded 250.0")
    assert "`iss` is not exactly" in refusals[0]
    (entry,) = world.decisions()
    (review,) = world.payloads(entry, "human_approved")
    assert (entry.status, review["reviewer"], review["assurance"]) == ("executed", "user:dana", "verified")
    run("lowest", world, "-m", "spanseal", "verify")
    world.assert_verifies()


def test_the_demos_waiting_call_is_approved_in_the_inbox(world):
    serve = [python_of("lowest-inbox"), "-m", "spanseal", "serve", "--inbox-as", "user:dana", "--port=0"]
    assert "events are intact." in run("lowest", world, "-m", "spanseal", "demo")
    waiting = json.loads(run("lowest", world, "-m", "spanseal", "approvals", "list", "--json"))["decision_id"]

    env = world.environment() | {"PYTHONPATH": str(ROOT / "src")}
    with running(serve, cwd=world.folder, env=env, stdout=subprocess.PIPE) as server:
        address = re.search(r"http://[\d.:]+", server.stdout.readline())[0]
        with httpx.Client(base_url=address, trust_env=False, timeout=60) as pages:
            assert headline(answer(pages, pages.get(f"/approvals/{waiting}"), "approve"))[1] == "This call is approved"
            assert headline(pages.get(f"/decisions/{waiting}")) == (200, "This record is verified")

    run("lowest-inbox", world, "-c", "import spanseal.viewer.inbox.openid")
    run("lowest", world, "-m", "spanseal", "verify")
