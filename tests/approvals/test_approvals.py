"""Approvals: bound to one call, used once, and trusted only from the ledger."""

import subprocess
import sys

import pytest
from agent_framework import AgentSession, Content, Message, tool

from spanseal import Denied
from spanseal.testing import call

from support.conversations import replay
from support.paused import LARGE, Paused
from support.world import POLICY, ROOT, shared


@pytest.fixture
def paused(world, run):
    return Paused(world, run)


@pytest.fixture(params=["ask rule", "always_require"])
async def asked(request, world, paused):
    native = request.param == "always_require"
    await paused.start(tools=[tool(world.refund, approval_mode="always_require")] if native else None)
    return paused


async def test_an_approved_call_runs_under_the_decision_that_asked(world, asked):
    assert (world.ran, world.statuses()) == ([], ["pending"])

    told = await asked.resume(await asked.approve(reason="Damaged."))

    assert (told, world.ran, world.statuses()) == (["refunded 250.0"], [("refund", 7, 250.0, "USD")], ["executed"])
    assert world.types(asked.id) == [
        "decision_created",
        "policy_evaluated",
        "human_approved",
        "tool_requested",
        "tool_executed",
    ]
    (review,) = world.payloads(asked.id, "human_approved")
    assert (review["reviewer"], review["assurance"], review["reason"]) == ("user:dana", "asserted", "Damaged.")
    assert [span.context.trace_id for span in world.spans("authorize")] == [
        s.context.trace_id for s in world.spans("invoke")
    ]
    assert world.sql("SELECT arguments FROM approvals") == [(None,)]
    world.assert_verifies()
    world.assert_bundles_verify()


async def test_always_require_asks_even_where_the_policy_allows(world, paused):
    await paused.start(call("refund", order=7, amount="5"), tools=[tool(world.refund, approval_mode="always_require")])
    assert world.payloads(paused.id, "policy_evaluated")[0]["rule_id"] == "always-require"
    assert await paused.resume(await paused.approve(reviewer="user:erin")) == ["refunded 5.0"]


async def test_approving_an_always_require_call_does_not_lift_a_denial(world, paused):
    await paused.start(call("delete_order", order=7), tools=[tool(world.tools[2], approval_mode="always_require")])
    (told,) = await paused.resume(await paused.approve())
    assert (world.ran, world.statuses(), "Nothing is ever deleted." in told) == ([], ["denied"], True)


async def test_a_session_edited_after_the_approval_is_refused_and_recorded(world, asked):
    response = await asked.approve()
    assert '\\"amount\\": 250' in asked.snapshot
    asked.snapshot = asked.snapshot.replace('\\"amount\\": 250', '\\"amount\\": 2500')

    (told,) = await asked.resume(response)

    assert (world.ran, world.statuses(), asked.incidents()) == ([], ["denied"], ["call_changed"])
    assert "differ" in told
    world.assert_bundles_verify()


async def test_an_approval_is_for_one_subject(world, asked):
    await asked.resume(await asked.approve(), subject="user:mallory")
    assert (world.ran, asked.incidents()) == ([], ["subject_changed"])


async def test_an_approval_is_used_once_even_if_the_response_drops_its_decision(world, asked):
    await asked.resume(await asked.approve())
    await asked.resume()
    await asked.resume(Content.from_function_approval_response(True, asked.request.id, asked.request.function_call))
    assert (len(world.ran), world.statuses(), asked.incidents()) == (1, ["executed"], ["already_used"] * 2)


async def test_an_edited_index_approves_nothing(world, asked):
    world.sql("UPDATE decisions SET verdict = 'auto_allowed'")
    with pytest.raises(Denied):
        await asked.resume(policy=POLICY)
    assert world.ran == []


@pytest.mark.parametrize("native", [False, True])
async def test_approving_one_call_of_a_batch_approves_no_other(world, paused, native):
    tools = [tool(world.refund, approval_mode="always_require"), world.get_order] if native else None
    await paused.start([LARGE, call("get_order", order=7), call("refund", order=8, amount=300)], tools=tools)
    first, second = paused.requests

    await paused.resume(await paused.approve(first), await paused.approve(second, approved=False))

    assert sorted(world.ran) == [("get_order", 7), ("refund", 7, 250.0, "USD")]
    assert sorted((e.tool, e.status, "human_approved" in world.types(e)) for e in world.decisions()) == [
        ("get_order", "executed", False),
        ("refund", "executed", True),
        ("refund", "rejected", False),
    ]


async def test_a_sibling_that_the_framework_marks_approved_is_still_asked_about(world, paused):
    await paused.start(
        [call("get_order", order=7), LARGE], tools=[world.refund, tool(world.get_order, approval_mode="always_require")]
    )

    await paused.resume(await paused.approve())

    assert (world.ran, world.statuses()) == ([("get_order", 7)], ["executed", "pending"])
    assert [request.function_call.name for request in paused.reply.user_input_requests] == ["refund"]


async def test_answering_the_framework_without_a_review_says_how_to_record_one(world, asked):
    with pytest.raises(Denied, match=r"bridge\.review"):
        await asked.resume()
    assert (world.ran, world.statuses()) == ([], ["pending"])

    await asked.resume(await asked.approve())
    assert world.statuses() == ["executed"]


@pytest.mark.parametrize("native", [False, True])
async def test_the_same_session_can_be_resumed_once_the_review_is_recorded(world, run, native):
    bridge, session = world.bridge(), AgentSession()
    tools = [tool(world.refund, approval_mode="always_require")] if native else None
    agent = world.agent(bridge, LARGE, "Done.", tools=tools)
    (request,) = (await run(agent, session=session)).user_input_requests
    with pytest.raises(Denied, match="No review is recorded"):
        await run(agent, Message("user", [request.to_function_approval_response(True)]), session=session)

    response = await bridge.review(request, approved=True, reviewer="user:dana")
    await run(agent, Message("user", [response]), session=session)

    assert (len(world.ran), world.statuses()) == (1, ["executed"])


async def test_a_rejection_is_recorded_and_cannot_be_overridden(world, asked):
    await asked.resume(await asked.approve(approved=False, reason="Too much."))
    (told,) = await asked.resume()

    assert (world.ran, world.statuses(), "Too much." in told) == ([], ["rejected"], True)
    with pytest.raises(ValueError, match="already rejected by user:dana"):
        await asked.approve()
    world.assert_bundles_verify()


async def test_a_rejection_given_only_to_the_framework_is_recorded_without_a_name(world, asked):
    await asked.resume(asked.request.to_function_approval_response(False))
    assert [payload["reviewer"] for payload in world.payloads(asked.id, "human_rejected")] == [None]
    world.assert_bundles_verify()


async def test_rejecting_to_the_framework_withdraws_a_recorded_approval(world, asked):
    await asked.approve()
    await asked.resume(asked.request.to_function_approval_response(False))
    await asked.resume()
    assert (world.ran, asked.incidents()) == ([], ["withdrawn", "void"])


@pytest.mark.parametrize(
    ("reviewer", "code"), [("user:erin", "not_a_reviewer"), (" USER:Alice", "own_call"), ("support", "own_call")]
)
async def test_only_a_listed_reviewer_approves_and_never_their_own_call(world, paused, reviewer, code):
    await paused.start(policy=POLICY.replace('["user:dana"]', '["user:dana", "*lice", support]'))
    with pytest.raises(Denied):
        await paused.approve(reviewer=reviewer)
    assert (paused.incidents(), world.statuses()) == ([code], ["pending"])


async def test_a_reviewer_must_satisfy_every_rule_that_asks(paused):
    await paused.start(policy=POLICY + "  - {id: finance, tools: [refund], effect: ask, reviewers: [user:frank]}")
    for reviewer in ("user:dana", "user:frank"):
        with pytest.raises(Denied, match="does not list"):
            await paused.approve(reviewer=reviewer)


async def test_an_approval_expires(world, paused, skip_ahead):
    await paused.start(policy=POLICY.replace("effect: ask", "effect: ask, expires: 1h"))
    response = await paused.approve()
    skip_ahead(minutes=61)

    (told,) = await paused.resume(response)
    assert (world.ran, world.statuses(), "expired" in told) == ([], ["denied"], True)


async def test_an_unanswered_call_expires_and_its_arguments_are_forgotten(world, paused, skip_ahead):
    await paused.start()
    skip_ahead(hours=25)
    world.keep_time()
    await world.agent(world.bridge(traced=False), call("get_order", order=1), "Done.").run("Go")

    assert (world.statuses(), world.sql("SELECT arguments FROM approvals")) == (["denied", "executed"], [(None,)])
    with pytest.raises(Denied, match="expired"):
        await paused.approve()


@pytest.mark.parametrize(
    ("policy", "code"),
    [
        (POLICY + "  - {id: freeze, tools: [refund], effect: deny}", "policy"),
        (POLICY + "limits: [{id: cap, per: workspace, sum: args.amount, max: 200}]", "limit"),
        (POLICY.replace("user:dana", "user:frank"), "not_a_reviewer"),
    ],
    ids=["denial", "limit", "reviewers"],
)
async def test_the_policy_is_checked_again_on_resume(world, paused, policy, code):
    await paused.start()
    await paused.resume(await paused.approve(), policy=policy)
    assert (world.ran, world.statuses(), paused.incidents()) == ([], ["denied"], [code])


async def test_a_person_reads_and_answers_from_the_command_line(any_world, run):
    world, paused = any_world, Paused(any_world, run)
    await paused.start(call("refund", order=918273645, amount=250, currency="E\u202eUR\x1b"))
    assert b"918273645" not in world.stored_bytes()

    assert world.cli_json("approvals", "list")["decision_id"] == paused.id
    assert world.cli_json("approvals", "show", paused.id)["arguments"] == {
        "order": 918273645,
        "amount": 250,
        "currency": "E\u202eUR\x1b",
    }
    assert '"currency": "E\\u202eUR\\u001b"' in world.cli("approvals", "show", paused.id).output
    assert world.cli("approvals", "approve", paused.id, "--reviewer", "user:alice").exit_code == 1
    assert world.cli("approvals", "approve", paused.id, "--reviewer", "user:dana").exit_code == 0
    assert world.cli("approvals", "reject", paused.id, "--reviewer", "user:dana").exit_code == 2
    assert (
        world.cli("approvals", "list", "--json").output,
        world.cli_json("approvals", "show", paused.id)["status"],
    ) == ("", "approved")

    assert await paused.resume() == ["refunded 250.0"]
    world.assert_verifies()


async def test_a_rejection_from_the_command_line_reaches_the_model(world, asked):
    world.cli("approvals", "reject", asked.id, "--reviewer", "user:dana", "--reason", "No receipt.")
    assert await asked.resume() == ["refund was denied: A person rejected the call. No receipt."]


def test_one_approval_resumed_by_several_new_processes_runs_once(any_world):
    world = any_world
    environment = world.environment()

    def example(step):
        command = [sys.executable, ROOT / "examples" / "refund_with_approval.py", step]
        return subprocess.Popen(command, cwd=world.folder, env=environment, stdout=subprocess.PIPE, text=True)

    assert "approvals approve" in example("ask").communicate()[0]
    (entry,) = world.decisions()
    assert "still waits" in example("resume").communicate()[0]
    assert world.cli("approvals", "approve", entry.decision_id, "--reviewer", "user:dana").exit_code == 0

    racing = [example("resume") for _ in range(3)]
    outputs = [*(worker.communicate()[0] for worker in racing), example("resume").communicate()[0]]

    assert sorted(output.count("Paying 480") for output in outputs) == [0, 0, 0, 1]
    assert [(each.decision_id, each.status) for each in world.decisions()] == [(entry.decision_id, "executed")]
    world.assert_verifies()


def test_the_airline_conversations_with_every_change_approved(world):
    original = shared("airline/policy.yaml").read_text()
    policy = original.replace("send_certificate]\n    effect: allow", "send_certificate]\n    effect: ask")

    report = replay(world, shared("airline/conversations.jsonl"), world.policy(policy), "--approve-as", "user:dana")

    asked = [entry for entry in world.decisions() if entry.verdict == "human_approval_required"]
    assert report[1:5] == [621, 472, 139, 10]
    assert [(entry.status, world.payloads(entry, "human_approved")[0]["reviewer"]) for entry in asked] == [
        ("executed", "user:dana")
    ] * 139
    world.assert_verifies()
