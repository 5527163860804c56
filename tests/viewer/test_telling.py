"""How pages and commands tell what happened."""

import re
import time

import pytest
from agent_framework import Message

from spanseal import Denied
from spanseal.audit.traces.backend import Backend
from spanseal.testing import call

from support.backends import Scripted
from support.core import declare
from support.pages import browse, headline, words
from support.traces import as_jaeger, back_up, jaeger_json, support_chat, trace_id
from support.world import POLICY


async def waiting_refund(world, policy=POLICY):
    bridge = world.bridge(policy)
    agent = world.agent(bridge, lambda messages: call("refund", order=7, amount=250) if len(messages) == 1 else "Done.")
    session = agent.create_session()
    with bridge.acting_for("user:alice"):
        (request,) = (await agent.run("Go", session=session)).user_input_requests
    return bridge, agent, session, request


def everywhere(world, decision_id):
    """What its page and `show` say."""
    return words(browse(world).get(f"/decisions/{decision_id}")), world.cli("show", decision_id).stdout


async def test_a_waiting_call_says_who_may_answer_and_until_when(world):
    await waiting_refund(world)
    (entry,) = world.decisions()
    expiry = world.payloads(entry, "policy_evaluated")[0]["approval_terms"]["expires_at"][:19].replace("T", " ")
    for said in everywhere(world, entry.decision_id):
        assert f"It waits until {expiry} UTC for a reviewer who matches user:dana." in said
    assert world.cli_json("log", "--status", "pending")["decision_id"] == entry.decision_id


async def test_an_approval_reads_as_expired_before_the_sweep_and_after_it(any_world):
    world = any_world
    bridge, _, _, request = await waiting_refund(world, POLICY.replace("effect: ask,", "effect: ask, expires: 1s,"))
    (entry,) = world.decisions()
    time.sleep(1)

    for stored in ("pending", "denied"):
        assert world.statuses() == [stored]
        pages = browse(world)
        for path in ("/", "/?status=expired", "/?status=denied", f"/traces/{entry.trace_id}"):
            assert 'data-status="expired"' in pages.get(path).text
        for said in everywhere(world, entry.decision_id):
            assert ("The request expired unanswered" in said, "pending" in said) == (True, False)
        assert " expired " in world.cli("log").stdout
        assert world.cli("log", "--status", "pending", "--json").stdout == ""
        assert [
            world.cli_json("log", "--status", "denied")["status"],
            world.cli_json("show", entry.decision_id)["summary"]["status"],
            world.cli_json("verify", entry.decision_id)["status"],
            world.cli_json("verify", entry.trace_id)["calls"][0]["status"],
        ] == ["denied"] * 4
        with pytest.raises(Denied):  # This records the expiry.
            await bridge.review(request, approved=True, reviewer="user:dana")


async def test_a_trace_that_the_ledger_lacks_says_what_the_backend_answered(world):
    await support_chat(world)
    with world.provider.get_tracer("web").start_as_current_span("GET /") as span:
        path = f"/traces/{trace_id(span)}"
    with Scripted() as backend:
        pages = browse(world, Backend(backend.url))
        assert headline(pages.get(path)) == (404, "Nothing was found")

        backend.pages[f"/api{path}"] = (403, {}, "")
        refused = pages.get(path)
        assert (headline(refused), "HTTP 403" in refused.text) == ((502, "The trace backend could not be asked"), True)

        backend.pages[f"/api{path}"] = (200, {"Content-Type": "text/html"}, "Please sign in.")
        assert pages.get(path).status_code == 502

        backend.serve(f"/api{path}", jaeger_json(as_jaeger(world.spans("GET /"))))
        object.__setattr__(pages.site, "trace_url", "https://traces.example/{trace_id}")
        page = pages.get(path)
        assert headline(page) == (404, "This trace has no decisions")
        assert f'href="https://traces.example/{trace_id(span)}"' in page.text
        assert "show no tool call" in world.cli("verify", trace_id(span), "--backend", backend.url).stderr
        backend.shutdown()
        backend.socket.close()
        assert "could not be reached" in pages.get(path).text


async def test_the_trace_of_a_refused_second_resume_leads_with_the_refusal(world):
    bridge, agent, session, request = await waiting_refund(world)
    answer = await bridge.review(request, approved=True, reviewer="user:dana")
    with bridge.acting_for("user:alice"):
        for copy in [type(session).from_dict(session.to_dict()) for _ in range(2)]:
            await agent.run(Message("user", [answer]), session=copy)
    _, ran, refused = (run.trace_id for run in world.decisions("run"))
    (entry,), pages = world.decisions(), browse(world)

    lead = "It did not run in this trace."
    assert f"{entry.decision_id} {lead}" in words(pages.get(f"/traces/{refused}"))
    assert f"refund: {lead}" in world.cli("verify", refused).stdout
    assert "It ran and returned. That was in another trace." in words(pages.get(f"/traces/{refused}"))
    assert "refund: user:dana approved it (name asserted, not checked). It ran and returned.\n" in (
        world.cli("verify", ran).stdout
    )


async def test_a_long_trace_against_a_cut_ledger_gets_a_short_summary_and_a_next_step(world):
    await support_chat(world)
    restore = back_up(world)
    world.exporter.clear()
    await world.agent(world.bridge(), [call("get_order", order=n) for n in range(40)], "Done.").run("Go")
    lost = trace_id(world.spans()[0])
    restore()
    with Scripted() as backend:
        backend.serve(f"/api/traces/{lost}", jaeger_json(as_jaeger(world.spans())))
        page = browse(world, Backend(backend.url)).get(f"/traces/{lost}")
        said = world.cli("verify", lost, "--backend", backend.url).stdout.splitlines()

    shown = re.findall("<li>(.*)</li>", page.text.partition("<details>")[0])
    assert (page.status_code, len(shown) <= 6, len(said) <= 8, "What to do" in page.text) == (409, True, True, True)
    assert "cut short or restored from an older copy" in shown[0]
    assert shown[0] in said[1]
    assert "(39 more like this.)" in " ".join(shown)


def test_a_decision_without_a_tool_is_named_by_its_kind(world):
    world.bridge()
    halt_id = world.cli_json("halt", "--reason", "Fraud")["decision_id"]
    assert "<title>Halt · spanseal</title>" in browse(world).get(f"/decisions/{halt_id}").text


async def test_calls_of_one_tool_are_told_apart(world):
    await world.agent(world.bridge(), [call("refund", order=n, amount=5) for n in range(3)], "Done.").run("Go")
    entries = world.decisions()
    page = browse(world).get(f"/traces/{entries[0].trace_id}").text
    for number, entry in enumerate(entries, 1):  # In the list, and at each of its four events.
        assert re.findall(f'{entry.decision_id}"><bdi>(.*?)<', page) == [f"refund #{number}"] * 5


async def test_refusals_reasons_and_outcomes_are_plain_sentences(world):
    policy = POLICY.replace("effect: ask,", 'effect: ask, reason: "Large refunds\\nneed a look.\\n",')
    bridge, agent, session, request = await waiting_refund(world, policy)
    (entry,) = world.decisions()
    with pytest.raises(Denied):
        await bridge.review(request, approved=True, reviewer="user:bob")
    answer = await bridge.review(request, approved=True, reviewer="user:dana", reason="Damaged.\nSee the photo.")
    with bridge.acting_for("user:alice"):
        await agent.run(Message("user", [answer]), session=session)
    bridge.record_outcome(entry.decision_id, {"paid": True, "bank": {"fee": None, "notes": ["a"]}}, observer="bank")

    for said in everywhere(world, entry.decision_id):
        assert "approval. Large refunds need a look." in said
        assert "The answer of user:bob was refused. The rule does not list this reviewer." in said
        assert 'Reason: "Damaged. See the photo."' in said
        assert 'bank reported the outcome: bank.fee is null, bank.notes is ["a"], paid is true.' in said


async def test_a_decision_that_ran_twice_tells_both_results(world):
    results = ["Paid."]

    def refund(order: int, amount: int) -> str:
        """Refund an order."""
        return results.pop()  # It fails the second time.

    bridge, proposed = world.bridge(None), call("refund", order=7, amount=25)
    decision_id = declare(bridge, max_tool_calls=2)["decision_id"]
    with bridge.decision_context(decision_id):
        await world.agent(bridge, proposed, proposed, "Done.", tools=[refund]).run("Go")

    for said in everywhere(world, decision_id):
        assert "It was started 2 times: 1 returned and 1 failed." in said
