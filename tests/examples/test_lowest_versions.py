"""The lowest versions that pyproject.toml allows without the inbox. test_install.py has those with it, on SQLite."""

from support import tokens
from support.backends import program, run_with

APPROVAL = """
import asyncio, sys
from agent_framework import Agent, AgentSession
from spanseal import Bridge, OidcToken, SpansealError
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
            except SpansealError:
                print("Refused")
        await agent.run(answer, session=session)

with Bridge("policy.yaml") as bridge:
    asyncio.run(main(bridge))
"""


def test_the_demo_and_an_approval_with_a_reviewers_token_run_and_verify(make_world, postgres_server):
    python = program("lowest/installed").parent / "bin" / "python"
    world = make_world(postgres_server.new_database())

    def run(*arguments):
        result = run_with(python, world, *arguments)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    world.policy(tokens.VERIFIED)
    tokens.publish_keys(world.folder)
    wrong = (tokens.token(iss=tokens.ISSUER[:-3]), tokens.token(aud="other"), tokens.token(tokens.OTHER_KEY))

    assert run("-c", APPROVAL, *wrong, tokens.token()).splitlines() == ["Refused"] * 3 + ["Refunded 250.0"]
    (entry,) = world.decisions()
    (review,) = world.payloads(entry, "human_approved")
    assert (entry.status, review["reviewer"], review["assurance"]) == ("executed", "user:dana", "verified")
    assert "Verified" in run("-m", "spanseal", "demo")
    run("-m", "spanseal", "verify")
    world.assert_verifies()
