"""Whatever a tool returns, its caller gets that very object, and the record says no more than was seen."""

import contextlib
import dataclasses
import functools
import io
import json
from collections import deque
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
from agent_framework import Content
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mcp.types import CallToolResult, TextContent
from pydantic import BaseModel

from spanseal import Denied

from support import adapters
from support.world import ALLOW_ALL

LEARNING = "default: allow\nfacts: [{id: seen, tools: [tool], key: result.id, value: result}]"
ADAPTERS = [adapters.on_agent_framework, adapters.on_core, adapters.on_agentchat]


@dataclasses.dataclass
class Box:
    id: object


@dataclasses.dataclass
class Unset:
    id: object
    pdf: str = dataclasses.field(init=False)


class Model(BaseModel):
    id: object
    keys: int = 0


class Slotted:
    __slots__ = ("id",)

    def __init__(self, held):
        self.id = held


def odd_values(touched):
    """Each notes in `touched` when it is used up or asked for something."""

    def generator():
        touched.append("generator")
        yield 1

    class Row:
        def __getattr__(self, name):
            touched.append(name)
            raise KeyError(name)

    class Lenient:
        def __getattr__(self, name):
            touched.append(name)

    class Sealed:
        def __getattribute__(self, name):
            raise KeyError(name)

    class Pages(list):
        def __iter__(self):
            touched.append("pages")
            return super().__iter__()

    class OwnSecret:
        def get_secret_value(self):
            return self

    def cycle():
        made = []
        made += [made, made]
        return made

    def mock(kind, **options):
        return kind(side_effect=lambda: touched.append("mock"), **options)

    makers = (generator, Row, Lenient, Sealed, Pages, OwnSecret, cycle, object, io.StringIO, Path, ValueError)
    more = (
        lambda: map(touched.append, ["map"]),
        lambda: mock(Mock),
        lambda: mock(MagicMock, spec=dict),
        lambda: contextlib.contextmanager(generator)(),
        lambda: Model,
    )
    leaves = st.sampled_from([*makers, *more]).map(lambda make: [make()]) | (
        st.none() | st.integers() | st.floats() | st.text() | st.binary() | st.decimals() | st.dates() | st.uuids()
    ).map(lambda value: [value])
    holders = [list, tuple, deque, Box, Unset, Slotted]
    holders += [lambda items: {"id": 1, "items": items}, lambda items: MappingProxyType(dict(enumerate(items)))]
    holders += [lambda items: Model.model_construct(id=items), lambda items: SimpleNamespace(id=items)]
    # Each value is in a list of one, so that Hypothesis itself leaves it alone.
    return st.recursive(
        leaves,
        lambda inner: st.builds(
            lambda hold, items: [hold([item for (item,) in items])],
            st.sampled_from(holders),
            st.lists(inner, max_size=3),
        ),
        max_leaves=6,
    )


@pytest.mark.parametrize("policy", [ALLOW_ALL, LEARNING], ids=["recording", "learning"])
def test_the_caller_gets_the_same_object_untouched_and_the_call_has_a_result(world, policy):
    bridge, touched, calls = world.bridge(policy), [], []
    values = odd_values(touched)

    @settings(max_examples=150, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def check(data):
        held = data.draw(values)
        touched.clear()

        @bridge.guard
        def tool():
            calls.append(bridge.current_decision_id)
            return held[0]

        with bridge.run():
            assert tool() is held[0]
        assert touched == []

    check()
    recorded = {entry.decision_id: entry.status for entry in world.decisions()}
    assert list(recorded) == calls
    assert {"executed", "unknown"} <= set(recorded.values()) <= {"executed", "failed", "unknown"}
    world.assert_verifies()


@pytest.mark.parametrize("make", [Mock, MagicMock, io.StringIO, lambda: Unset(1), lambda: deque([iter("ab")])])
def test_a_result_with_no_canonical_form_is_recorded_without_a_commitment(world, make):
    world.bridge(ALLOW_ALL).guard(lambda: make())()
    assert "result_commitment" not in world.payloads(world.decisions()[0], "tool_executed")[0]


async def test_a_body_that_has_yet_to_run_is_not_recorded_as_executed(world):
    bridge, ran = world.bridge(ALLOW_ALL), []

    def logged(function):
        return functools.wraps(function)(lambda: function())

    def rows():
        ran.append("rows")
        yield

    async def chunks():
        ran.append("chunks")
        yield

    async def pay():
        ran.append("pay")

    async def forgot_to_await():
        return pay()

    bodies = (logged(rows), logged(chunks), logged(pay), contextlib.contextmanager(rows))
    generator, stream, coroutine, manager = (bridge.guard(body)() for body in bodies)
    late = await bridge.guard(forgot_to_await)()
    assert (ran, world.statuses()) == ([], ["unknown"] * 5)

    with manager:
        list(generator), [each async for each in stream], await coroutine, await late
    assert (len(ran), world.statuses()) == (5, ["unknown"] * 5)


CHECKED = """\
facts: [{id: checked, tools: [check], key: args.customer, value: "true"}]
rules:
  - {id: check, tools: [check], effect: allow}
  - {id: after-check, tools: [refund], when: "args.customer in facts.checked", effect: allow}
"""
ERRORS = {
    "MCP": CallToolResult(content=[TextContent(type="text", text="No match.")], is_error=True),
    "MCP as sent": {"content": [], "isError": True},
    "Agent Framework": Content.from_error(message="No match."),
    "exception": LookupError("No match."),
}


async def on_guard(bridge, tools, *calls):
    guarded = {tool.__name__: bridge.guard(on_deny="tell_model")(tool) for tool in tools}
    with bridge.run():
        return [guarded[call.name](**json.loads(call.arguments)) for call in calls]


@pytest.mark.parametrize("drive", [on_guard, *ADAPTERS])
@pytest.mark.parametrize("error", ERRORS)
async def test_an_error_that_is_returned_is_a_failure_and_teaches_nothing(world, drive, error):
    def check(customer: str) -> object:
        return ERRORS[error]

    def refund(customer: str) -> str:
        return "paid"

    calls = (adapters.call(tool, customer="c-7") for tool in ("check", "refund"))
    await drive(world.bridge(CHECKED), [check, refund], *calls)
    assert world.statuses() == ["failed", "denied"]


def grep(world, pattern):
    return "\n".join(f"{path}:{line}" for path in world.keys.glob(pattern) for line in path.read_text().splitlines())


@pytest.mark.parametrize("drive", [on_guard, *ADAPTERS])
@pytest.mark.parametrize("mode", ["enforce", "observe"])
async def test_a_result_or_an_error_that_holds_the_gates_secrets_is_withheld(world, drive, mode):
    def search(pattern: str, fail: bool = False) -> str:
        if fail:
            raise RuntimeError(grep(world, pattern))
        return grep(world, pattern)

    calls = [adapters.call("search", pattern=p, fail=fail) for p in ("*.key", "*.secret") for fail in (False, True)]
    bridge = world.bridge(ALLOW_ALL, mode=mode)
    *withheld, public = await drive(bridge, [search], *calls, adapters.call("search", pattern="*.pem"))

    told = "search ran. Its result is withheld, because it holds one of the gate's own secrets."
    assert [each.removeprefix("Error: ") for each in withheld] == [told] * 4
    assert public == grep(world, "*.pem")
    assert world.statuses() == ["executed", "failed", "executed", "failed", "executed"]
    codes = [[each["code"] for each in world.payloads(call, "incident_flagged")] for call in world.decisions()]
    assert codes == [["withheld"]] * 4 + [[]]
    assert "withheld" in world.cli("show", world.decisions()[0].decision_id).output
    world.assert_verifies()


@pytest.mark.parametrize(
    "wrap",
    [
        str.encode,
        json.dumps,
        lambda text: text[:-40],
        lambda text: {text: object()},
        lambda text: [Slotted(SimpleNamespace(lines=text.splitlines()))],
        lambda text: CallToolResult(content=[TextContent(type="text", text=text)], is_error=True),
    ],
)
def test_a_key_that_another_process_made_is_withheld_in_any_wrapping(world, wrap):
    bridge = world.bridge(ALLOW_ALL)
    bridge.guard(lambda: wrap("Nothing secret. " * 9))()
    before = set(world.keys.glob("*.key"))
    assert world.cli("keys", "rotate").exit_code == 0
    (new,) = set(world.keys.glob("*.key")) - before

    with pytest.raises(Denied, match="withheld") as caught, bridge.authorize("read") as permit:
        permit.result = wrap(new.read_text())
    assert (caught.value.rule_id, permit.result) == ("own-files", None)


def test_a_result_that_only_refers_to_the_bridge_is_handed_over(world):
    bridge = world.bridge(ALLOW_ALL)
    assert bridge.guard(lambda: SimpleNamespace(bridge=bridge))().bridge is bridge
