"""`spanseal.scrubbed`, with the framework's content capture on and off."""

import re

import pytest
from agent_framework import WorkflowBuilder
from agent_framework.observability import OBSERVABILITY_SETTINGS
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import Link

from spanseal import SpansealError, scrubbed
from spanseal.testing import call

from support.backends import Scripted
from support.content import (
    CONTENT_NAMES,
    KEPT_NAMES,
    OPENINFERENCE_CANARIES,
    OPENINFERENCE_SCOPES,
    OTHER_CANARIES,
    OTHER_NAMES,
    PYDANTIC_AI_CANARIES,
    canaries,
    run_adk_and_openllmetry,
    run_openinference,
    run_pydantic_ai,
)
from support.traces import as_jaeger, verify_spans

DIGEST = re.compile("hmac-sha256:[0-9a-f]{32}")


def scrubbing(world, **options):
    exporter = InMemorySpanExporter()
    world.provider.add_span_processor(SimpleSpanProcessor(scrubbed(exporter, **options)))
    return exporter.get_finished_spans


def secrets_in(spans):
    return canaries(encode_spans(spans).SerializeToString())


@pytest.fixture(params=[False, True], ids=["capture off", "capture on"])
def capture(request, monkeypatch):
    monkeypatch.setattr(OBSERVABILITY_SETTINGS, "enable_sensitive_data", request.param)
    return request.param


async def test_no_content_of_a_run_leaves_and_its_trace_still_verifies(world, run, capture):
    def get_card(owner: str) -> str:
        return "SECRET-result-"

    def get_broken() -> str:
        raise ValueError("SECRET-exception-")

    sent, script = scrubbing(world), (call("get_card", owner="SECRET-argument-"), call("get_broken"), "SECRET-reply-")
    agent = world.agent(world.bridge(), *script, tools=[get_card, get_broken], instructions="SECRET-instructions-")
    await run(agent, "SECRET-prompt-")

    if capture:
        assert secrets_in(world.spans()) == {"prompt", "instructions", "argument", "result", "exception", "reply"}
    assert (secrets_in(sent()), len(sent())) == (set(), len(world.spans()))
    assert verify_spans(world, "--strict", spans=as_jaeger(sent()))[0] == 0


async def test_no_content_of_a_failing_workflow_leaves(world, capture):
    sent, bridge = scrubbing(world), world.bridge()
    first = world.agent(bridge, "SECRET-reply-", name="first")
    second = world.agent(bridge, RuntimeError("SECRET-exception-"), name="second")
    with pytest.raises(RuntimeError, match="SECRET"):
        await WorkflowBuilder(start_executor=first).add_edge(first, second).build().run("SECRET-prompt-")

    assert secrets_in(world.spans()) or not capture
    assert secrets_in(sent()) == set()


def test_the_applications_own_span_keeps_what_it_names_and_loses_its_exception_text(world):
    sent, tracer = scrubbing(world, keep=["shop.*", "message", "why", "key"]), trace.get_tracer("shop")
    own = {"shop.region": "eu", "shop.items": (1, 2), "shop.total": 2.5, "message": "kept"}
    with tracer.start_as_current_span("parent") as parent:
        link = Link(parent.get_span_context(), {"why": "retry"})
        with pytest.raises(KeyError), tracer.start_as_current_span("POST", attributes=own, links=[link]) as span:  # noqa: PT012
            span.add_event("cache.miss", {"key": "k1"})
            raise KeyError("SECRET-exception-")

    before, after = world.spans()[0], sent()[0]
    assert (secrets_in([before]), secrets_in([after])) == ({"exception"}, set())
    assert (dict(after.attributes), dict(after.events[0].attributes)) == (own, {"key": "k1"})
    assert (after.events[1].attributes["exception.type"], dict(after.links[0].attributes)) == (
        "KeyError",
        {"why": "retry"},
    )
    assert DIGEST.fullmatch(after.status.description)
    for name in ("name", "context", "parent", "kind", "start_time", "end_time", "resource", "instrumentation_scope"):
        assert getattr(after, name) == getattr(before, name)


@pytest.mark.parametrize("value", ["SECRET-a-", ("SECRET-a-", None), b"SECRET-a-", "SECRET-a-\ud800", float("nan"), 7])
def test_other_libraries_content_of_any_type_becomes_a_digest(world, value):
    sent = scrubbing(world)
    names = ("gen_ai.prompt.0.content", "gen_ai.completion", "gen_ai.tool.call.result", "message", "shop.card")
    with trace.get_tracer("autogen SingleThreadedAgentRuntime").start_as_current_span("send") as span:
        span.set_attributes(dict.fromkeys(names, value))
        span.add_event("gen_ai.user.message", {"content": value})

    (after,) = sent()
    values = [*after.attributes.values(), *after.events[0].attributes.values()]
    assert [bool(DIGEST.fullmatch(each)) for each in values] == [True] * 6


def test_only_names_that_are_known_to_hold_no_content_pass(world):
    sent, names = scrubbing(world), dict.fromkeys([*CONTENT_NAMES, *OTHER_NAMES, *KEPT_NAMES], "text")
    trace.get_tracer("shop").start_span("anything", attributes=names).end()

    assert {name for name, value in sent()[0].attributes.items() if value == "text"} == set(KEPT_NAMES)


def test_also_wins_and_takes_patterns_and_names_that_look_like_one(world):
    sent = scrubbing(world, keep=["*shop*", "items*"], also=(name for name in ["shop.card.*", "items[0]", "user.id"]))
    names = [
        "user.id",
        "shop.card.number",
        "shop.card.0.cvc",
        "items[0]",
        "shop.cards",
        "shopXcard.id",
        "my.shop.card.id",
    ]
    trace.get_tracer("shop").start_span("pay", attributes=dict.fromkeys(names, "text")).end()

    assert [name for name, value in sent()[0].attributes.items() if value == "text"] == names[4:]


def raw_and_scrubbed(world, run):
    with Scripted() as backend:
        for path in ("/raw", "/scrubbed"):
            backend.serve(path, "")
        run(world, raw=f"{backend.url}/raw", scrubbed=f"{backend.url}/scrubbed")
    return [b"".join(body for at, _, body in backend.requests if at == path) for path in ("/raw", "/scrubbed")]


def test_no_content_that_pydantic_ai_records_leaves(world):
    raw, clean = raw_and_scrubbed(world, run_pydantic_ai)
    assert (canaries(raw), canaries(clean), b"get_card" in clean) == (PYDANTIC_AI_CANARIES, set(), True)


def test_adk_and_openllmetry_let_no_content_out_and_parallel_calls_raise_no_alarm(world):
    raw, clean = raw_and_scrubbed(world, run_adk_and_openllmetry)

    assert (canaries(raw), canaries(clean)) == (OTHER_CANARIES, set())
    for sent in (b"traceloop.entity.input", b"gcp.vertex.agent.", b"execute_tool (merged)"):
        assert sent in clean
    assert world.statuses() == ["executed"] * 3
    verified = world.cli("verify", world.folder / "spans.json", "--strict")
    assert verified.exit_code == 0, verified.output


def test_no_content_that_openinferences_instrumentors_record_leaves(world):
    raw, clean = raw_and_scrubbed(world, run_openinference)
    assert (canaries(raw), canaries(clean)) == (OPENINFERENCE_CANARIES, set())
    for kept in (b"llm.token_count.prompt", b"loopgrid.decision_id", *OPENINFERENCE_SCOPES):
        assert kept in clean


def test_digests_match_only_for_one_value_under_one_key(world):
    exporters = [scrubbing(world, key=key) for key in (b"k" * 16, b"k" * 16, b"j" * 16, None, None)]
    for value in ("yes", "no"):
        trace.get_tracer("shop").start_span("chat", attributes={"gen_ai.prompt": value}).end()

    digests = [[span.attributes["gen_ai.prompt"] for span in sent()] for sent in exporters]
    assert (digests[0] == digests[1], len({digest for pair in digests for digest in pair})) == (True, 8)


@pytest.mark.parametrize(
    "options", [{"key": b"short"}, {"key": "text" * 8}, {"keep": "shop.id"}, {"also": [re.compile("a")]}]
)
def test_a_weak_key_or_a_bare_name_is_refused(options):
    with pytest.raises(SpansealError, match="must be"):
        scrubbed(InMemorySpanExporter(), **options)
