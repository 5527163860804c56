"""Recorded conversations, and replaying them."""

import json
import re

from agent_framework import Content, Message
from openai.types.chat import ChatCompletionMessage
from openai.types.responses import ResponseFunctionToolCall, ResponseReasoningItem

from support.world import run_program


def recorded(*calls):
    made = [
        {"id": "1", "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
        for name, args in calls
    ]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Help"}]},
        *(
            m
            for one in made
            for m in (
                {"role": "assistant", "content": None, "tool_calls": [one]},
                {"role": "tool", "tool_call_id": "1", "content": "ok"},
            )
        ),
        {"role": "assistant", "content": "Done \u2028 now."},
    ]
    return json.dumps({"messages": messages}, ensure_ascii=False) + "\n"


LINE = recorded(("refund", {"amount": 500}), ("delete_order", {"ctx": 1}), ("get_order", {"ctx": 1}))


def replay(world, conversations, policy, *flags):
    """In a process of its own, since it sets the global tracer provider."""
    where = ["--ledger", world.ledger, "--keys", world.keys]
    result = run_program(
        "-m", "spanseal", "replay", conversations, "--policy", policy, *where, "--json", *flags, cwd=world.folder
    )
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    return [report[key] for key in ("conversations", "tool_calls", "allowed", "asked", "denied", "by_rule")]


def private_values(conversations):
    """Customer ids, payment ids, e-mail addresses, streets and names that are too long to occur by chance."""
    text = conversations.read_text().replace("\\", "")
    found = re.findall(r"[a-z]+_[a-z]+_\d{4,7}|certificate_\d{7}|[\w.]+@example\.com", text)
    return {*found, *re.findall(r'"(?:address1|first_name|last_name)": "([^"]{6,})"', text)}


CALLS = [("refund", {"amount": 500}), ("delete_order", {"order": 1}), ("get_order", {"order": 1})]


def chat_completions():
    """`CALLS` in one reply, as OpenAI's own classes write them. The next three are the same conversation."""
    made = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
        for name, args in CALLS
    ]
    reply = ChatCompletionMessage.model_validate({"role": "assistant", "tool_calls": made}).model_dump()
    results = [{"role": "tool", "tool_call_id": name, "content": f"{name} ok"} for name, _ in CALLS]
    return {"messages": [{"role": "user", "content": "Help"}, reply, *results]}


def responses():
    items = [
        ResponseReasoningItem(type="reasoning", id="rs_1", summary=[]),
        *(
            ResponseFunctionToolCall(type="function_call", call_id=name, name=name, arguments=json.dumps(args))
            for name, args in CALLS
        ),
    ]
    results = [{"type": "function_call_output", "call_id": name, "output": f"{name} ok"} for name, _ in CALLS]
    return {"input": [{"role": "user", "content": "Help"}, *(item.model_dump() for item in items), *results]}


def anthropic_messages():
    from anthropic.types import ThinkingBlock, ToolUseBlock

    blocks = [
        ThinkingBlock(type="thinking", thinking="Hm.", signature="s"),
        *(ToolUseBlock(type="tool_use", id=name, name=name, input=args) for name, args in CALLS),
    ]
    results = [{"type": "tool_result", "tool_use_id": name, "content": f"{name} ok"} for name, _ in CALLS]
    reply = {"role": "assistant", "content": [block.model_dump() for block in blocks]}
    return {"messages": [{"role": "user", "content": "Help"}, reply, {"role": "user", "content": results}]}


def agent_framework_messages():
    messages = [
        Message("user", ["Help"]),
        Message("assistant", [Content.from_function_call(name, name, arguments=args) for name, args in CALLS]),
        Message("tool", [Content.from_function_result(name, result=f"{name} ok") for name, _ in CALLS]),
    ]
    return {"messages": [message.to_dict() for message in messages]}


def converse():
    """As Bedrock's API reference has it."""
    made = [{"toolUse": {"toolUseId": name, "name": name, "input": args}} for name, args in CALLS]
    results = [{"toolResult": {"toolUseId": name, "content": [{"text": f"{name} ok"}]}} for name, _ in CALLS]
    thinking = {"reasoningContent": {"reasoningText": {"text": "Hm."}}}
    said = [("user", [{"text": "Help"}]), ("assistant", [thinking, *made]), ("user", results)]
    return {"messages": [{"role": role, "content": content} for role, content in said]}


def gemini():
    """As its REST API has it, where a call need have no id."""
    made = [{"functionCall": {"name": name, "args": args}, "thoughtSignature": "cw=="} for name, args in CALLS]
    results = [{"functionResponse": {"name": name, "response": {"output": f"{name} ok"}}} for name, _ in CALLS]
    said = [("user", [{"text": "Help"}]), ("model", [{"text": "Hm.", "thought": True}, *made]), ("user", results)]
    return {"contents": [{"role": role, "parts": parts} for role, parts in said]}


FORMATS = [chat_completions, responses, anthropic_messages, agent_framework_messages, converse, gemini]
