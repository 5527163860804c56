"""A fact is learned from an MCP tool's value, in whichever form the server sends it."""

import json
import sys

import msgspec
import pytest
from agent_framework import MCPStdioTool
from mcp.types import CallToolResult, ImageContent, TextContent

from spanseal import Call
from spanseal.policy.facts import lessons
from spanseal.policy.loader import load_policy
from spanseal.protocol.readings import readings
from spanseal.testing import call

from support.world import ROOT

POLICY = """default: allow
facts:
  - {id: paid, tools: ["get_*"], key: args.order, value: result.paid}
rules:
  - {id: too-much, tools: [refund], when: "args.amount > facts.paid[args.order]", effect: deny}
"""
ORDER = {"id": 7, "paid": 80}
IMAGE = ImageContent(type="image", data="aGk=", mime_type="image/png")


def text(value):
    return TextContent(type="text", text=value if isinstance(value, str) else json.dumps(value))


def learned(result, value="result.paid"):
    policy = load_policy("policy.yaml", POLICY.replace("result.paid", f'"{value}"').encode())
    (lesson,) = lessons(policy.facts, Call("get_order", {"order": 7}), readings(result))
    return lesson.value and msgspec.msgpack.decode(lesson.value)


@pytest.mark.parametrize(
    "options", [{}, {"tool_result_content": "both"}, {"tool_result_content": "content_first"}], ids=str
)
async def test_each_form_of_a_real_servers_answer_teaches(world, options):
    forms = ["get_model", "get_json_text", "get_with_image", "get_with_summary", "get_with_summary_and_image"]
    script = [
        step for n, form in enumerate(forms) for step in (call(form, order=n), call("refund", order=n, amount=80))
    ]
    program = str(ROOT / "tests" / "programs" / "mcp_orders.py")
    async with MCPStdioTool("shop", sys.executable, args=[program], **options) as server:
        await world.agent(world.bridge(POLICY), *script, "Done.", tools=[server, world.refund]).run("Refund them.")
    assert [forms[order] for _, order, *_ in world.ran] == forms


@pytest.mark.parametrize(
    "result",
    [
        CallToolResult(content=[text(ORDER), IMAGE]),
        CallToolResult(content=[text("Order 7:"), text(ORDER)]),
        CallToolResult(content=[text({"paid": 1})], structured_content=ORDER),
        CallToolResult(content=[], structured_content={"result": json.dumps(ORDER)}),
        {"content": [{"type": "text", "text": "One order."}], "structuredContent": ORDER},
        [{"type": "resource", "resource": {"uri": "order://7", "text": json.dumps(ORDER)}}],
        [text(ORDER), IMAGE],
    ],
)
def test_a_result_that_the_host_hands_over_teaches_likewise(result):
    assert learned(result) == 80
    assert learned(result, "has(result.paid)") is True


def test_blocks_that_differ_are_a_list_and_none_is_taken_for_the_whole():
    result = CallToolResult(content=[text(ORDER), text({"id": 8, "paid": 5})])
    assert (learned(result), learned(result, "result.map(o, o.paid)")) == (None, [80, 5])


def test_a_fact_can_still_read_the_wrapping():
    assert learned({"result": json.dumps(ORDER)}, "size(result.result)") == len(json.dumps(ORDER))
    assert learned({"result": 5}, "result") == {"result": 5}
    assert learned([text(ORDER), IMAGE], "result[1].type") == "image"
