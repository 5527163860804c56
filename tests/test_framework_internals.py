"""Each private part of Agent Framework that spanseal relies on. A failure here means that one has moved."""

from test_mcp_and_pins import server

from spanseal.adapters.agent_framework import internals


async def test_an_mcp_tool_leads_to_its_server_and_to_the_arguments_that_it_sends():
    async with server("docs", tool_name_prefix="docs") as docs:
        (function,) = [function for function in docs.functions if function.name == "docs_search"]
        assert internals.mcp_origin(function) == (docs, "search")
        assert internals.mcp_arguments(docs, "search", {"query": "q", "session": 1, "_meta": 2}) == {"query": "q"}


def test_a_delegating_tool_leads_to_its_agent(world):
    helper = world.agent(None)
    assert internals.wrapped_agent(helper.as_tool()) is helper
    assert internals.mcp_origin(helper.as_tool()) is None
