"""The formats that `spanseal replay` reads. Where a library has classes for one, they write the sample."""

import json
from typing import get_args

import pytest
from agent_framework import AgentSession, Content, Message, tool
from openai.types.chat import ChatCompletionMessageCustomToolCall
from openai.types.responses import (
    ResponseCustomToolCall,
    ResponseFunctionWebSearch,
    ResponseInputItem,
    ResponseOutputItem,
)
from openai.types.responses.response_output_item import LocalShellCall

from spanseal.errors import BadInput
from spanseal.replay.conversations import read_conversations
from spanseal.replay.formats import steps
from spanseal.testing import call

from support.backends import program, run_with
from support.conversations import CALLS, FORMATS, LINE, chat_completions, converse, gemini, recorded, responses
from support.world import POLICY

LAYOUTS = {
    "a line": json.dumps,
    "indented": lambda document: json.dumps(document, indent=2).replace("\n", "\r\n"),
    "in a list": lambda document: json.dumps([document], indent=1),
    "bare list": lambda document: json.dumps(*document.values(), indent=1),
    "a message a line": lambda document: "\n".join(map(json.dumps, *document.values())),
}


def saved(world, document):
    path = world.folder / "past.json"
    path.write_text(document if isinstance(document, str) else json.dumps(document))
    return path


def report(world, document, policy=POLICY):
    return world.cli_json("replay", saved(world, document), "--policy", world.policy(policy))


def replies(path):
    (exchanges,) = read_conversations(path)
    turns = [turn for exchange in exchanges for turn in exchange.turns if turn.calls]
    return [[(made.tool, json.loads(made.arguments), made.result) for made in turn.calls] for turn in turns]


def said(*content, **more):
    return {"messages": [{"role": "assistant", "content": list(content), **more}]}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sample", FORMATS)
def test_every_format_and_layout_gives_the_same_calls_and_results(world, sample, layout):
    path = saved(world, LAYOUTS[layout](sample()))
    assert replies(path) == [[(name, args, f"{name} ok") for name, args in CALLS]]


def test_the_calls_of_every_format_are_judged(world):
    found = report(world, "\n".join(json.dumps(sample(), indent=2) for sample in FORMATS))
    assert [found[key] for key in ("conversations", "tool_calls", "allowed")] == [6, 18, 6]
    assert found["by_rule"] == {"large-refund": 6, "no-deleting": 6}


async def test_a_saved_session_with_an_approval_holds_each_call_once(world):
    tools = [world.get_order, tool(world.refund, approval_mode="always_require")]
    agent = world.agent(None, [call("get_order", order=1), call("refund", order=1, amount=500)], "Done.", tools=tools)
    session = AgentSession()
    (request,) = (await agent.run("Help", session=session)).user_input_requests
    await agent.run(Message("user", [request.to_function_approval_response(True)]), session=session)

    assert replies(saved(world, session.to_dict())) == [
        [("get_order", {"order": 1}, "delivered"), ("refund", {"order": 1, "amount": 500}, "refunded 500.0")]
    ]


def test_codex_rollouts_are_judged_by_their_items_alone(world):
    prompt, *items = responses()["input"]
    offer = {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "refund"}]}
    lines = [
        ("session_meta", {"id": "1", "cwd": "/"}),
        ("turn_context", {"model": "m"}),
        *(("response_item", item) for item in (offer, prompt | {"type": "message"}, *items)),
        ("event_msg", {"type": "item_completed", "item": {"type": "McpToolCall"}}),
        ("compacted", {"message": "", "replacement_history": items}),
    ]
    rollout = "".join(json.dumps({"timestamp": "", "type": kind, "payload": held}) + "\n" for kind, held in lines)

    assert replies(saved(world, rollout)) == [[(name, args, f"{name} ok") for name, args in CALLS]]
    found = report(world, rollout * 2)
    assert (found["conversations"], found["by_rule"]) == (2, {"large-refund": 2, "no-deleting": 2})


def test_every_item_type_of_openais_sdk_is_known_but_a_reference():
    models = [model for union in (ResponseInputItem, ResponseOutputItem) for model in get_args(get_args(union)[0])]
    kinds = {str(model.model_fields["type"].annotation).split("'")[1] for model in models} - {"message"}
    refused = set()
    for kind in kinds:
        try:
            [*steps({"type": kind, "name": "a", "input": ""}, "")]
        except BadInput:
            refused.add(kind)
    assert (refused, len(kinds) > 30) == ({"item_reference"}, True)


def test_the_reply_in_a_response_of_bedrock_or_gemini_is_judged(world):
    request, reply = converse()["messages"][:1], {"output": {"message": converse()["messages"][1]}}
    candidates = [{"content": gemini()["contents"][1]}, {"finishReason": "SAFETY"}]
    found = report(world, [reply, {"messages": request} | reply, {"candidates": candidates}])
    assert found["by_rule"] == {"large-refund": 3, "no-deleting": 3}


@pytest.mark.parametrize("contents", ["Help", ["Help"], {"parts": {"text": "Help"}}])
def test_geminis_short_forms_and_a_blocked_prompt_are_read(world, contents):
    reply = {"role": "model", "parts": {"functionCall": {"name": "refund", "args": {"amount": 500}}}}
    blocked = {"promptFeedback": {"blockReason": "SAFETY"}}
    found = report(world, [{"contents": contents, "candidates": [{"content": reply}]}, blocked])
    assert (found["conversations"], found["by_rule"]) == (2, {"large-refund": 1})


@pytest.mark.parametrize("layout", [json.dumps, lambda entries: "\n".join(map(json.dumps, entries))])
def test_a_response_that_names_the_one_before_it_shares_its_history(world, layout):
    fetch, send = ({"type": "function_call", "call_id": n, "name": n, "arguments": "{}"} for n in ("fetch", "send"))
    result = {"type": "function_call_output", "call_id": "fetch", "output": "A page."}
    entries = [
        {"id": "r1", "previous_response_id": None, "input": "Help", "output": [fetch]},
        {"id": "r2", "previous_response_id": "r1", "input": [result], "output": [send]},
        {"id": "r3", "previous_response_id": "r2", "output": [send]},
        {"id": "r4", "previous_response_id": None, "input": "Help", "output": [send]},
    ]
    policy = "default: allow\nrules: [{id: tainted, tools: [send], when: \"'fetch' in history\", effect: deny}]"
    found = report(world, layout(entries), policy)
    assert [found[key] for key in ("conversations", "tool_calls", "by_rule")] == [2, 4, {"tainted": 2}]


@pytest.mark.parametrize("given", ["Mail ann@example.org", [{"role": "user", "content": "Mail ann@example.org"}]])
def test_the_input_of_a_response_is_the_users_word_as_bare_text_too(world, given):
    sent = [
        {"type": "function_call", "call_id": to, "name": "send", "arguments": json.dumps({"to": f"{to}@example.org"})}
        for to in ("ann", "eve")
    ]
    policy = "default: allow\nvouch: [{from: user}]\nrules: [{id: stranger, when: '!vouched(args.to)', effect: deny}]"
    assert report(world, [{"input": given, "output": sent}], policy)["by_rule"]["stranger"] == 1


def test_what_geminis_sdk_saves_is_read(world):
    script = """if True:
        import sys
        from google.genai.types import GenerateContentResponse
        response = GenerateContentResponse.model_validate_json(sys.argv[1])
        print(response.model_dump_json(), response.model_dump_json(by_alias=True, exclude_none=True))
    """
    ran = {"role": "model", "parts": [{"executableCode": {"code": "1"}}, {"codeExecutionResult": {"output": "1"}}]}
    given = {"automaticFunctionCallingHistory": gemini()["contents"], "candidates": [{"content": ran}]}
    found = report(world, run_with(program("other-tracing/bin/python"), world, "-c", script, json.dumps(given)).stdout)
    assert (found["hosted"], found["by_rule"]) == (2, {"large-refund": 2, "no-deleting": 2})


def test_a_structured_result_of_bedrock_or_gemini_is_the_tools_value(world):
    in_converse, in_gemini, value = converse(), gemini(), {"text": "paid", "total": 5}
    in_converse["messages"][2]["content"][0]["toolResult"]["content"] = [{"json": value}]
    in_gemini["contents"][2]["parts"][0]["functionResponse"]["response"] = value
    assert [json.loads(replies(saved(world, each))[0][0][2]) for each in (in_converse, in_gemini)] == [value] * 2


def test_results_without_ids_are_paired_in_order(world):
    document = chat_completions()
    for message in document["messages"]:
        message.pop("tool_call_id", None)
    assert replies(saved(world, document)) == [[(name, args, f"{name} ok") for name, args in CALLS]]


def test_custom_and_built_in_tools_are_judged_by_their_arguments(world):
    custom = {"name": "sql", "input": "drop"}
    in_chat = ChatCompletionMessageCustomToolCall.model_validate({"id": "a", "type": "custom", "custom": custom})
    action = {"type": "exec", "command": ["drop"], "env": {}}
    items = [
        ResponseCustomToolCall(type="custom_tool_call", call_id="a", **custom),
        LocalShellCall(type="local_shell_call", id="i", call_id="b", status="completed", action=action),
    ]
    policy = """default: allow
rules:
  - {id: sql, tools: [sql], when: args.input == 'drop', effect: ask}
  - {id: shell, tools: [local_shell], when: "'drop' in args.command", effect: ask}
"""
    document = [said(tool_calls=[in_chat.model_dump()]), {"output": [item.model_dump() for item in items]}]
    found = report(world, document, policy)
    assert (found["asked"], found["by_rule"]) == (3, {"sql": 2, "shell": 1})


def anthropics_search():
    from anthropic.types import ServerToolUseBlock  # Slow to load, so only the process that runs this test does.

    return ServerToolUseBlock(type="server_tool_use", id="s", name="web_search", input={})


@pytest.mark.parametrize(
    "hosted",
    [
        anthropics_search,
        lambda: ResponseFunctionWebSearch(
            type="web_search_call", id="s", status="completed", action={"type": "search", "query": "q"}
        ),
        lambda: Content.from_mcp_server_tool_call("s", "web_search"),
    ],
    ids=["Anthropic", "Responses", "Agent Framework"],
)
def test_a_call_that_the_provider_ran_is_counted_apart_and_joins_history(world, hosted):
    document = said(hosted().to_dict())
    document["messages"] += json.loads(LINE)["messages"]
    policy = "default: allow\nrules: [{id: tainted, tools: [refund], when: \"'web_search' in history\", effect: deny}]"
    found = report(world, document, policy)
    assert [found[key] for key in ("tool_calls", "hosted", "by_rule")] == [3, 1, {"tainted": 1}]


def test_arguments_that_are_not_json_reach_the_policy_as_raw(world):
    line = recorded(("a", "bad"), ("a", {"a": 1})).replace('\\"bad\\"', "{bad")
    policy = "default: allow\nrules: [{id: raw, when: has(args.raw), effect: deny}]"
    assert report(world, line, policy)["by_rule"] == {"raw": 1}
    assert world.statuses() == ["denied", "executed"]


@pytest.mark.parametrize(
    ("document", "named"),
    [
        (said({"type": "tool-call", "toolName": "secret"}), "messages[0].content[0] has the unknown type `tool-call`"),
        (said({"toolRun": {"name": "secret"}}), "has no `type`, but the keys `toolRun`"),
        ({"messages": [{"role": "assistant", "blocks": ["secret"]}]}, "the keys `role`, `blocks`"),
        ({"messages": [{"type": "ai", "data": "secret"}]}, "unknown type `ai`"),
        ({"turns": ["secret"]}, "has the keys `turns`"),
        ({"contents": [{"parts": [{"functionCall": {"name": "secret"}}]}]}, "is a `function_call` outside"),
        (said({"functionCall": {"name": "a"}, "function_call": {"name": "secret"}}), "has no `type`"),
        ({"type": "response_items", "payload": {"type": "function_call"}}, "payload is a `function_call` outside"),
        ({"input": [{"type": "item_reference", "id": "secret"}]}, "unknown type `item_reference`"),
        (said(toolCalls=[{"name": "secret"}]), "messages[0].toolCalls looks like a tool call"),
        (said() | {"choices": [{"message": {"tool_calls": ["secret"]}}]}, "choices[0].message.tool_calls looks like"),
        (said() | {"output": [{"type": "function_call"}]}, "output[0] is a `function_call` outside"),
        (said(tool_calls=[{"function": {"name": "secret", "parameters": {"a": 1}}}]), "but has `parameters`"),
        (said(tool_calls=[{"name": "secret", "args": {}}]), "neither `function` nor `custom`"),
        ({"messages": [{"role": "tool", "content": "secret"}]}, "result of a call that was not found"),
        ('{"messages": ["secret"], "messages": []}', "the same key twice"),
        ('{\n"messages": [\nsecret]}', "at line 4, column 1"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_shape_that_is_not_understood_is_named_even_among_good_ones(world, document, named):
    path = saved(world, LINE + (document if isinstance(document, str) else json.dumps(document)))
    result = world.cli("replay", path, "--policy", world.policy(POLICY))
    assert (result.exit_code, result.stderr.startswith(f"Error: {path}:2: ")) == (2, True)
    assert named in result.stderr
    assert "secret" not in result.stderr


def test_a_file_without_a_call_gets_no_all_clear(world):
    path = saved(world, said('<tool_call>{"name": "delete_order"}</tool_call>'))
    result = world.cli("replay", path, "--policy", world.policy(POLICY))
    assert (result.exit_code, "no tool call" in result.stderr) == (2, True)


def test_notes_and_tool_definitions_beside_the_messages_are_let_be(world):
    schema = {"name": "a", "parameters": {"properties": {"tool_calls": {"type": "array"}}}}
    document = chat_completions() | {"tools": [{"type": "function", "function": schema}], "usage": {"tool_calls": 3}}
    assert report(world, document)["tool_calls"] == 3
