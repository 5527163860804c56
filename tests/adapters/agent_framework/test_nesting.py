"""Arguments that are nested too deeply to be read."""

import pytest
from agent_framework import AgentSession, Content, tool

from spanseal.adapters.arguments import parsed
from spanseal.evidence.canonical import Unencodable, plain
from spanseal.testing import call

from support.world import ALLOW_ALL, tool_results


def storing(world, mode=None):
    def store(value: object) -> None:
        world.ran.append(value)

    return tool(store, approval_mode=mode)


@pytest.mark.parametrize("levels", [65, 500, 100_000])
@pytest.mark.parametrize("mode", ["never_require", "always_require"])
@pytest.mark.parametrize("around", [("[", "]"), ('{"a":', "}")], ids=["lists", "objects"])
async def test_deep_arguments_are_denied(world, run, levels, mode, around):
    arguments = '{"value":' + around[0] * levels + "1" + around[1] * levels + "}"
    proposed = Content.from_function_call("1", "store", arguments=arguments)
    agent = world.agent(world.bridge(ALLOW_ALL), proposed, "Done.", tools=[storing(world, mode)])
    await run(agent, session=AgentSession())

    assert (world.ran, world.statuses()) == ([], ["denied"])
    if mode == "never_require":
        assert "nested more than 64 levels" in tool_results(agent.client)[0]


async def test_arguments_that_the_client_has_parsed_are_denied_too(world, run):
    value = []
    for _ in range(500):
        value = [value]
    proposed = Content.from_function_call("1", "store", arguments={"value": value})
    await run(world.agent(world.bridge(ALLOW_ALL), proposed, "Done.", tools=[storing(world)]))
    assert (world.ran, world.statuses()) == ([], ["denied"])


async def test_many_brackets_side_by_side_or_in_text_reach_the_tool_whole(world, run):
    value = [[[n]] for n in range(200)] + ['\\"' + "[{" * 200, "\\", "[" * 200]
    await run(world.agent(world.bridge(ALLOW_ALL), call("store", value=value), "Done.", tools=[storing(world)]))
    assert world.ran == [value]


def test_raw_arguments_of_any_depth_are_refused_as_too_deep():
    with pytest.raises(Unencodable, match="nested more than 64"):
        plain(parsed('{"value":' + "[" * 100_000 + "]" * 100_000 + "}"))
