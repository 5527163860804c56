"""Runs, streams, token counts and commitments."""

import enum
import gc
import hashlib
import logging
import warnings

import pytest
from agent_framework import Content, Message

from spanseal.adapters.agent_framework.values import messages_value, result_value
from spanseal.evidence.canonical import encode
from spanseal.ledger.keyring import Keyring
from spanseal.testing import ScriptedClient, call

from support.usage import usage


def opens(world, entry, event_type, field, key, value):
    """Whether the stored commitment is the documented one for `value`."""
    (body,) = [body for body in world.events(entry) if body.event_type == event_type][:1]
    with world.location.read() as records:
        salt = Keyring(world.keys).secret().salts(records.seed(entry)).salt(body.event_id, field)
    salted = encode(value) if field == "arguments" else hashlib.sha256(encode(value)).digest()
    assert body.payload.get("commitment_scheme") == (None if field == "arguments" else "salted-sha256")
    return (body.payload.get("proposed_action") or body.payload)[key] == hashlib.sha256(salt + salted).hexdigest()


@pytest.mark.parametrize("closes", [False, True], ids=["bare break", "async with"])
async def test_breaking_out_of_a_stream_is_quiet_and_is_not_a_complete_reply(world, caplog, closes):
    bridge = world.bridge()

    async def read_one_chunk():
        stream = world.agent(bridge, "A long answer in many words.").run("Go", stream=True)
        async for _ in stream:
            break
        if closes:
            await stream.close()

    with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.WARNING):
        warnings.simplefilter("always")
        await read_one_chunk()
        gc.collect()
        await world.agent(bridge, call("get_order", order=1), "Done.").run("Go")

    abandoned, clean = world.decisions("run")
    assert ([str(warning.message) for warning in caught], [r for r in caplog.records if r.name == "spanseal"]) == (
        [],
        [],
    )
    assert "model_completed" not in world.types(abandoned)
    assert (abandoned.status, clean.status, clean.parent_decision_id) == ("failed", "completed", None)
    assert world.decisions()[0].parent_decision_id == clean.decision_id
    world.assert_verifies()


async def test_a_provider_error_fails_the_run_and_reaches_the_caller(world, run):
    with pytest.raises(ConnectionError, match="sk-secret"):
        await run(world.agent(world.bridge(), ConnectionError("sk-secret")))

    (entry,) = world.decisions("run")
    assert world.types(entry) == ["decision_created", "incident_flagged", "telemetry_ingested"]
    assert (entry.status, world.payloads(entry, "telemetry_ingested")[0]["error_type"]) == ("failed", "ConnectionError")
    assert b"sk-secret" not in world.stored_bytes()
    world.assert_bundles_verify()


async def test_a_reply_commitment_covers_its_tool_calls(world, run):
    proposed = Content.from_function_call("1", "get_order", arguments='{"order": 1}')
    other = Content.from_function_call("1", "get_order", arguments='{"order": 2}')
    await run(world.agent(world.bridge(), ["Looking.", proposed], "Done."))

    (entry,) = world.decisions("run")
    replies = [messages_value([Message("assistant", ["Looking.", made])]) for made in (proposed, other)]
    assert [opens(world, entry, "model_completed", "reply", "reply_commitment", r) for r in replies] == [True, False]


async def test_a_result_commitment_covers_its_bytes(world):
    files = [Content.from_data(b"%PDF-1.7 " + text, "application/pdf") for text in (b"one", b"two")]

    def get_invoice() -> Content:
        return files[0]

    await world.agent(world.bridge(), call("get_invoice"), "Done.", tools=[get_invoice]).run("Go")

    (entry,) = world.decisions()
    opened = [opens(world, entry, "tool_executed", "result", "result_commitment", result_value(f)) for f in files]
    assert opened == [True, False]


async def test_commitments_cover_the_prompt_and_the_arguments_with_their_defaults(world):
    await world.agent(world.bridge(), call("refund", order=1, amount=25), "Done.", instructions="Be kind.").run("Go")

    (parent,), (entry,) = world.decisions("run"), world.decisions()
    prompt = [
        {"role": "system", "contents": [{"type": "text", "text": "Be kind."}]},
        {"role": "user", "contents": [{"type": "text", "text": "Go"}]},
    ]
    arguments = {"order": 1, "amount": 25.0, "currency": "USD"}
    assert opens(world, parent, "model_completed", "prompt", "input_commitment", prompt)
    assert opens(world, entry, "decision_created", "arguments", "arguments_commitment", arguments)
    assert opens(world, entry, "tool_executed", "result", "result_commitment", "refunded 25.0")


async def test_equal_values_in_two_decisions_have_unrelated_commitments(world):
    await world.agent(world.bridge(), call("get_order", order=1), call("get_order", order=1), "Done.").run("Go")
    actions = [world.payloads(entry, "decision_created")[0]["proposed_action"] for entry in world.decisions()]
    assert actions[0]["arguments_commitment"] != actions[1]["arguments_commitment"]


async def test_deleting_a_seed_leaves_the_evidence_valid(world):
    await world.agent(world.bridge(), call("get_order", order=1), "Done.").run("Go")
    world.sql("UPDATE decisions SET seed = NULL")
    world.assert_verifies()
    world.assert_bundles_verify()


@pytest.mark.parametrize("gated", [True, False], ids=["middleware and processor", "processor alone"])
async def test_a_runs_tokens_are_counted_once(world, run, gated):
    bridge = world.bridge()
    await run(
        world.agent(bridge if gated else None, [call("get_order", order=1), usage(2239, 7)], ["Done.", usage(2569, 3)])
    )

    (entry,) = world.decisions("run")
    assert [payload["usage"]["input"] for payload in world.payloads(entry, "model_completed")] == [2239, 2569]
    assert world.payloads(entry, "telemetry_ingested")[0]["usage"] == {"input": 4808, "output": 10}


async def test_middleware_on_a_bare_chat_client_still_gates(world):
    bridge = world.bridge()
    client = ScriptedClient([call("delete_order", order=1), "No."], middleware=bridge.middleware[1:])
    await client.get_response([Message("user", ["Go"])], options={"tools": world.tools})
    assert (world.ran, world.statuses(), world.statuses("run")) == ([], ["denied"], ["completed"] * 2)


@pytest.mark.parametrize(
    "text", ["Hello", "", "$5", '"$"\0\u2028', "\ud800", enum.Enum("Word", {"a": "b"}, type=str).a]
)
def test_a_message_of_one_text_is_encoded_like_the_same_plain_value(text):
    plain = {"role": "user", "contents": [{"type": "text", "text": text}]}
    assert encode(messages_value([Message("user", [Content.from_text(text)])])) == encode([plain])
