"""No reader reports success on something that it did not understand.

Each sample holds one planted problem, which its command reports. The sample is then spoilt in every way below. The
command may still find the problem, or it may refuse the file, but it must never give the all-clear.
"""

import asyncio
import json
import zipfile
from collections.abc import Callable
from typing import NamedTuple

import pytest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext

from spanseal.evidence.bundles import ATTESTATION, MANIFEST
from spanseal.evidence.signing import Ed25519Signer

from support.conversations import FORMATS
from support.traces import as_jaeger, back_up, jaeger_json, otlp_json, support_chat
from support.world import POLICY


class Sample(NamedTuple):
    good: str  # Gets the all-clear.
    bad: str  # Holds the problem.
    command: Callable
    is_all_clear: Callable = lambda result: result.exit_code == 0


def misspelt(value):
    """The value with each key in turn under another name, and each list in turn inside an unknown wrapper."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield key, {(f"{name}x" if name == key else name): each for name, each in value.items()}
            yield from ((f"{key}.{place}", value | {key: changed}) for place, changed in misspelt(member))
    elif isinstance(value, list) and value:
        yield "wrapped", [{"items": value}]
        for n, member in enumerate(value):
            yield from ((f"{n}.{place}", [*value[:n], new, *value[n + 1 :]]) for place, new in misspelt(member))


def spoilt(good, bad):
    yield from {"empty": "", "blank": " \n", "prose": "Not found\n", "{}": "{}", "[]": "[]", "null": "null"}.items()
    yield "cut short", bad[: len(bad) // 2]
    yield "after a good one", f"{good}\n{bad}"
    yield "before a good one", f"{bad}\n{good}"
    if not good.startswith("-----BEGIN"):  # PEM allows text round its blocks.
        yield "prose after a good one", f"{good}\nNot found\n"
    if bad.startswith("{"):
        yield "its keys again, with good values", f"{bad.rstrip()[:-1]}, {good[1:]}"
        yield "wrapped, after a good one", f'{good}\n{{"body": {bad}}}'
        for place, changed in misspelt(json.loads(bad)):
            yield f"{place} misspelt", json.dumps(changed)
            yield f"{place} misspelt, after a good one", f"{good}\n{json.dumps(changed)}"


def conversations(sample):
    async def make(world):
        bad = json.dumps(sample())
        rule = "{id: large, tools: [refund], when: args.amount > 100, effect: deny}"
        policy = world.policy(f"default: allow\nrules: [{rule}]")
        return Sample(
            bad.replace("500", "5"),
            bad,
            lambda path: world.cli("replay", path, "--policy", policy, "--json"),
            lambda result: result.exit_code == 0 and not json.loads(result.stdout)["denied"],
        )

    make.__name__ = sample.__name__
    return make


async def policy(world):
    rule = {"id": "no", "tools": ["delete_*"], "when": "args.n > 1", "effect": "deny"}
    bad = json.dumps({"default": "allow", "rules": [rule]})
    return Sample(
        bad.replace("deny", "allow"),
        bad,
        lambda path: world.cli("policy", "explain", path, "--tool", "delete_a", "--args", '{"n": 2}', locate=False),
        lambda result: result.stdout.startswith("allow"),
    )


async def table(world):
    bad = json.dumps({"tests": [{"tool": "get_order", "expect": "allow", "rule": "other"}]})
    policy = world.policy(POLICY)
    return Sample(
        bad.replace("other", "look-ups"), bad, lambda path: world.cli("policy", "test", policy, path, locate=False)
    )


async def explained_arguments(world):
    policy = world.policy(POLICY)
    return Sample(
        '{"amount": 5}',
        '{"amount": 500}',
        lambda path: world.cli(
            "policy", "explain", policy, "--tool", "refund", "--args", path.read_text(), locate=False
        ),
        lambda result: result.stdout.startswith("allow"),
    )


def trace(write):
    async def make(world):
        await support_chat(world)
        good = write(world, world.spans())
        first = world.spans()[0]
        attributes = {"gen_ai.operation.name": "execute_tool", "loopgrid.decision_id": "dec_" + "0" * 24}
        context = SpanContext(first.context.trace_id, 7, is_remote=False)
        forged = ReadableSpan("execute_tool wire", context, attributes=attributes, resource=Resource({}))
        bad = json.dumps(json.loads(write(world, [forged])))
        return Sample(good.strip(), bad, lambda path: world.cli("verify", path, "--strict"))

    make.__name__ = write.__name__
    return make


def jaeger(_, spans):
    return jaeger_json(as_jaeger(spans))


async def disclosure(world):
    refund, _ = await support_chat(world)
    path = world.folder / "disclosed.json"
    world.cli("disclose", refund.decision_id, "result", "--value", "refunded 25.0", "-o", path)
    good = path.read_text()
    return Sample(
        good,
        good.replace("refunded 25.0", "refunded 5.0"),
        lambda path: world.cli("verify", refund.decision_id, "--disclosure", path),
    )


async def checkpoint(world):
    await support_chat(world)
    good, restore = world.cli("checkpoint").stdout, back_up(world)
    await support_chat(world)
    bad = world.cli("checkpoint").stdout
    restore()
    return Sample(good, bad, lambda path: world.cli("verify", "--checkpoint", path))


async def public_key(world):
    await support_chat(world)
    good, bad = (world.keys / "public-key.pem").read_text(), Ed25519Signer().public_key.pem.decode()
    return Sample(good, bad, lambda path: world.cli("verify", "--key", path))


def bundle(member):
    async def make(world):
        refund, _ = await support_chat(world)
        with zipfile.ZipFile(world.export(refund)) as archive:
            archive.extractall(folder := world.folder / "bundle")
        good = (folder / member).read_text()

        def verify(path):
            (folder / member).write_bytes(path.read_bytes())
            return world.cli("verify", folder)

        return Sample(good, good.replace(refund.decision_id, "dec_" + "0" * 24), verify)

    make.__name__ = member
    return make


READERS = [
    *map(conversations, FORMATS),
    *(policy, table, explained_arguments, trace(jaeger), trace(otlp_json), disclosure, checkpoint, public_key),
    *map(bundle, (MANIFEST, ATTESTATION)),
]


@pytest.mark.parametrize("reader", READERS)
def test_no_spoilt_file_gets_the_all_clear(world, reader):
    sample, path = asyncio.run(reader(world)), world.folder / "input"

    def passes(text):
        path.write_text(text, encoding="utf-8")
        return sample.is_all_clear(sample.command(path))

    assert (passes(sample.good), passes(sample.bad)) == (True, False)
    assert [name for name, text in spoilt(sample.good, sample.bad) if passes(text)] == []


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("args: {amount: 1,000}", "`000` has no value"),
        ("args: {amount:1000}", "`amount:1000` has no value"),
        ("args: {items: [{note: late, damaged}]}", "`damaged` has no value"),
        ("args: {amount: 1_000}", "is a number"),
        ("args: {amount: .5}", "is a number"),
        ("args: {<<: {amount: 1000}}", "`<<`"),
        ("subject: null", "Leave the key out"),
        ("history: ['get_order, refund']", "one tool"),
    ],
)
def test_a_row_that_would_test_another_call_than_was_meant_is_refused(world, row, cause):
    (path := world.folder / "table.yaml").write_text(f"tests:\n- {{tool: delete_order, expect: deny, {row}}}")
    result = world.cli("policy", "test", world.policy(POLICY), path, locate=False)
    assert (result.exit_code, f"{path}:2: " in result.stderr, cause in result.stderr) == (2, True, True), result.output


@pytest.mark.parametrize(
    "flags",
    [
        ["--history", "get_order,refund"],
        ["--history", "get_order refund"],
        ["--history", ""],
        ["--subject", ""],
        ["--tool", "refund "],
        ["--args", '{"amount": 500}', "--args", '{"order": 1}'],
    ],
    ids=" ".join,
)
def test_explain_refuses_to_answer_for_another_call_than_was_meant(world, flags):
    result = world.cli("policy", "explain", world.policy(POLICY), "--tool", "refund", *flags, locate=False)
    assert (result.exit_code, flags[0] in result.stderr) == (2, True)


@pytest.mark.parametrize("selection", ["tools: null", "tools: ~", "subjects: null", "tools: [a, null]"])
def test_a_rule_that_would_match_only_the_word_null_is_refused(world, selection):
    result = world.cli("policy", "check", world.policy(f"rules: [{{id: a, effect: deny, {selection}}}]"), locate=False)
    assert (result.exit_code, "Leave the key out" in result.stderr) == (2, True)


async def test_pins_that_were_never_seen_are_not_called_unchanged(world):
    await support_chat(world)
    result = world.cli("pins", "diff", "--workspace", "misspelt")
    assert (result.exit_code, "workspace misspelt" in result.stderr) == (2, True)
