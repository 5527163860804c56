"""Each private part of Agent Framework that spanseal relies on. A failure here means that one has moved.

Those about approvals show only in a whole run: see test_pausing.py, test_auto_approval.py and test_ag_ui.py.
"""

from agent_framework import AgentExecutor, AgentSession, FunctionInvocationContext, tool
from agent_framework_orchestrations import GroupChatBuilder, MagenticBuilder

from spanseal.adapters.agent_framework import internals
from spanseal.adapters.agent_framework.tools import describe

from support.mcp import server


async def test_an_mcp_tool_leads_to_its_server_and_to_the_arguments_that_it_sends():
    async with server("docs", tool_name_prefix="docs") as docs:
        (function,) = [function for function in docs.functions if function.name == "docs_search"]
        assert internals.mcp_origin(function) == (docs, "search")
        assert internals.mcp_arguments(docs, "search", {"query": "q", "session": 1, "_meta": 2}) == {"query": "q"}


async def test_an_mcp_tool_is_described_with_its_annotations_and_output_schema():
    async with server("docs", "Searches.", "annotations") as docs:
        search, ping = sorted(map(describe, docs.functions), key=lambda tool: tool.name, reverse=True)
    assert search.extras["annotations"] == {"title": "Find", "destructiveHint": True}
    assert search.extras["outputSchema"]["properties"]["result"]["type"] == "string"
    assert list(ping.extras) == ["outputSchema"]


def test_a_delegating_tool_leads_to_its_agent(world):
    helper = world.agent(None)
    assert internals.agents_behind(helper.as_tool()) == (helper,)
    assert internals.mcp_origin(helper.as_tool()) is None


def test_validated_arguments_are_reused_by_the_tool(world):
    function = tool(world.refund)
    context = FunctionInvocationContext(function, {"order": "1", "amount": 2})
    validated = internals.validated(function, context.arguments, context)
    assert validated == internals.validated(function, {"order": "1", "amount": 2}, None) == {"order": 1, "amount": 2.0}
    assert internals.validated(function, context.arguments, context) is validated


def test_a_workflow_leads_to_its_managing_agent_and_its_participants_sessions(world):
    leader, session = world.agent(None, name="leader"), AgentSession()
    member = AgentExecutor(world.agent(None), session=session)
    for builder in (
        GroupChatBuilder(participants=[world.agent(None)], orchestrator_agent=leader),
        MagenticBuilder(participants=[world.agent(None)], manager_agent=leader),
    ):
        assert leader in map(internals.managing_agent, builder.build().executors.values())
    assert internals.session_id(member) == session.session_id
