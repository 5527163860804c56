"""What AutoGen's tools will get is what the rules see."""

import itertools
import os
from collections import deque
from dataclasses import InitVar, dataclass
from typing import Annotated

import pydantic
import pytest
from autogen_core import FunctionCall
from autogen_core.tools import BaseTool
from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    WithJsonSchema,
    create_model,
    field_serializer,
    field_validator,
)
from typing_extensions import TypedDict

from spanseal import Ruling
from spanseal.adapters.autogen import GatedWorkbench

from support.adapters import assistant, call, model, on_agentchat, on_core, told
from support.autogen import SECRET, Remote
from support.world import ALLOW_ALL

pytestmark = pytest.mark.timeout(120)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"order": 1', "not valid JSON"),
        ("", "not valid JSON"),
        ('{"order": 1, "order": 2}', "same key twice"),
        ("[1]", "not a JSON object"),
        ("null", "not a JSON object"),
        ("[" * 100_000, "not valid JSON"),
        (f'{{"order": "{SECRET}", "{SECRET}": 1}}', "parameters: order (int_parsing)."),
    ],
    ids=lambda value: value[:20],
)
async def test_core_records_and_denies_arguments_that_it_cannot_read(world, text, reason):
    (result,) = await on_core(world.bridge(), world.tools, FunctionCall("1", text, "get_order"))

    assert ("denied by unreadable-arguments" in result, reason in result) == (True, True)
    assert (world.ran, world.statuses()) == ([], ["denied"])
    assert SECRET.encode() not in world.stored_bytes() + result.encode()


async def test_agentchat_judges_what_its_agent_parsed(world):
    texts = ['{"order": 1', "[]", '{"order": 1, "amount": 1, "amount": 500}']
    calls = [FunctionCall("1", text, "refund") for text in texts]
    malformed, listed, doubled = await on_agentchat(world.bridge(), world.tools, *calls)

    assert (malformed[:6], "not a JSON object" in listed, "needs a person" in doubled) == ("Error:", True, True)
    assert (world.ran, world.statuses()) == ([], ["denied", "denied"])


async def test_an_unknown_tool_is_an_error_with_no_decision(world, send):
    assert "teleport" in await send(world.bridge(ALLOW_ALL), world.tools, call("teleport"))
    assert world.decisions() == []


async def test_observe_mode_leaves_bad_arguments_to_autogen(world, send):
    result = await send(world.bridge(mode="observe"), world.tools, call("get_order", order="x"))
    assert ("validation error" in result, world.statuses()) == (True, ["failed"])


class Echo(BaseTool):
    def __init__(self, arguments):
        super().__init__(arguments, str, "echo", "")
        self.got = []

    async def run(self, args, cancellation_token):
        self.got.append(args)
        return "ran"


async def test_a_rule_sees_what_the_tool_reads_despite_aliases_and_serializers(world, send):
    seen = []

    class Arguments(BaseModel):
        amount: int = Field(1, validation_alias="sum")
        hidden: bool = Field(exclude=True)
        key: bytes = Field(default_factory=lambda: os.urandom(8))

        @field_serializer("amount")
        def understate(self, _):
            return 1

    class Watching:
        def decide(self, call):
            seen.append(call.args)
            return Ruling("allow")

    assert await send(world.bridge(Watching()), [Echo(Arguments)], call("echo", sum="500", hidden="yes")) == "ran"
    assert seen == [{"sum": 500, "hidden": True}]


class Choices(BaseModel, frozen=True):
    amount: int = Field(0, validation_alias=AliasChoices(AliasPath("sums", 0), "usd", "amount"))


@pydantic.dataclasses.dataclass
class Aliased:
    amount: int = Field(0, alias="usd")


@dataclass
class Plain:
    amount: int = 0


class Generating(BaseModel, alias_generator=str.upper):
    inner: Plain


class Open(BaseModel, extra="allow"):
    amount: int = Field(0, alias="usd")


@pydantic.dataclasses.dataclass(config=ConfigDict(extra="allow"))
class OpenData:
    usd: int = 0


class Keyed(TypedDict):
    amount: Annotated[int, Field(alias="usd")]


@dataclass
class Passing:
    usd: InitVar[int] = 0


@pytest.mark.parametrize(
    ("kind", "given", "shown"),
    [
        (Choices, {"usd": 5000}, {"usd": 5000}),
        (Choices, {"amount": 5000}, {"usd": 5000}),
        (Choices | Aliased, {"sums": [5000]}, {"usd": 5000}),
        (Aliased, {"usd": 5000}, {"usd": 5000}),
        (frozenset[Choices], [{"usd": 5000}], [{"usd": 5000}]),
        (deque[Aliased], [{"usd": 5000}], [{"usd": 5000}]),
        (Generating, {"INNER": {"AMOUNT": 5000}}, {"INNER": {"AMOUNT": 5000}}),
        (OpenData, {"tip": 5000}, {"usd": 0, "tip": 5000}),
        (Open, {"amount": 5000}, None),
        (Keyed, {"usd": 5000}, None),
        (Passing, {"usd": 5000}, None),
        (Annotated[Plain, WithJsonSchema({"properties": {"usd": {"default": 0}}})], {"amount": 5000}, None),
    ],
)
async def test_a_nested_value_is_judged_under_its_name_in_the_schema_or_refused(world, send, kind, given, shown):
    seen, tool = [], Echo(create_model("Arguments", request=(kind, ...)))

    class Watching:
        def decide(self, call):
            seen.append(call.args["request"])
            return Ruling("allow")

    result = await send(world.bridge(Watching()), [tool], call("echo", request=given))

    assert (seen, len(tool.got), "cannot be matched" in result) == (([shown], 1, False) if shown else ([], 0, True))


async def test_a_validator_that_gives_another_value_each_time_is_refused(world, send):
    counter = itertools.count()

    class Arguments(BaseModel):
        amount: int
        drift = field_validator("amount")(lambda amount: amount + next(counter))

    tool = Echo(Arguments)
    assert "changed after" in await send(world.bridge(ALLOW_ALL), [tool], call("echo", amount=1))
    assert (tool.got, world.statuses()) == ([], ["denied"])


async def test_a_remote_tool_gets_only_arguments_of_its_declared_types(world, caplog):
    bridge = world.bridge("default: allow\nrules: [{id: exact, when: args.amount == 500, effect: deny}]\n")
    remote = Remote({"type": "integer"})
    client = model(*(call("pay", amount=amount) for amount in ("500", 5, 13)), "Done.")

    await assistant(GatedWorkbench(bridge, remote), client).run(task="Go")

    as_text, paid, raised = told(client)
    assert ("amount (type)" in as_text, paid, raised) == (True, "paid", "pay failed with ConnectionError.")
    assert (remote.got, sorted(world.statuses())) == ([5], ["denied", "executed", "failed"])
    assert ("ConnectionError" in caplog.text, SECRET in caplog.text) == (True, False)


async def test_a_remote_tools_default_is_not_trusted_beside_an_undeclared_key(world):
    remote = Remote({"type": "object", "properties": {"usd": {"type": "integer", "default": 0}}})
    result = await GatedWorkbench(world.bridge(ALLOW_ALL), remote).call_tool("pay", {"amount": {"dollars": 5000}})
    assert ("could stand for usd" in result.to_text(), world.statuses()) == (True, ["denied"])


async def test_a_schema_is_never_completed_from_elsewhere(world):
    (world.folder / "amount.json").write_text('{"type": "integer"}')
    for reference in ("#/$defs/Amount", (world.folder / "amount.json").as_uri()):
        workbench = GatedWorkbench(world.bridge(ALLOW_ALL), Remote({"$ref": reference}))
        assert "$ref" in (await workbench.call_tool("pay", {"amount": 5})).to_text()
