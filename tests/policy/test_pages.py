"""The examples on the pages about policies run as they are printed."""

import re
import shlex
from pathlib import Path

import pytest

from spanseal import Denied
from spanseal.policy.loader import load_policy

from support.manual import blocks, text_of
from support.plain import denial


def run_lines(world, script, **options):
    return [world.cli(*shlex.split(line, comments=True)[1:], **options) for line in script.splitlines()]


def test_writing_a_policy(world):
    Path("policy.yaml").write_text(blocks("policy", "yaml")[0])
    Path("tests.yaml").write_text(blocks("policy#Testing a policy", "yaml")[0])
    checked, explained = run_lines(world, blocks("policy", "sh")[0], locate=False)
    assert (checked.exit_code, explained.output.startswith("ask by large-refund")) == (0, True)
    assert world.cli("policy", "test", "policy.yaml", "tests.yaml", locate=False).output == "2 passed, 0 failed\n"

    names = {"owner_of": {1: "user:alice"}.get}
    exec(blocks("policy#A policy in Python", "python")[0], names)
    with names["bridge"] as bridge, bridge.acting_for("user:alice"):
        assert [denial(bridge, "refund", order=n, amount=5) is None for n in (1, 2)] == [True, False]


@pytest.mark.usefixtures("world")
def test_facts(capsys):
    Path("policy.yaml").write_text(blocks("policy#Roles, time and earlier results", "yaml")[0])
    (program,) = blocks("policy#Roles, time and earlier results", "python")
    exec(program, {})
    assert capsys.readouterr().out.startswith("Refunding under dec_")
    with pytest.raises(Denied, match="too-much"):
        exec(program.replace("25", "81"), {})


def test_limits(world):
    first, *others = blocks("limits", "yaml")
    assert [len(load_policy(world.policy(text)).limits) for text in others] == [1, 0]
    bridge = world.bridge(first)
    with bridge.acting_for("user:alice"), bridge.run():
        told = [denial(bridge, "refund", customer="c", amount=amount) for amount in (400, 101, 1, 1, 1)]
    assert [text and text.split()[4] for text in told] == [None, "daily-refunds:", None, None, "per-customer:"]


def test_halting(world):
    bridge = world.bridge()
    _, status = run_lines(world, blocks("on-call#Halting calls", "sh")[0])
    assert "HALTED: all calls of refund" in status.output
    assert "Refunds are paused" in denial(bridge, "refund", amount=5)


def test_reviewing_a_change(world):
    Path("past.jsonl").write_text(blocks("replay", "json")[0])
    Path("policy.yaml").write_text(policy := blocks("policy", "yaml")[0])
    Path("old.yaml").write_text(policy.replace("100", "500"))
    (result,) = run_lines(world, blocks("replay", "sh")[2])
    assert result.exit_code == 1
    assert re.search(r"(?s)```\n(CONVERSATION.*?)```", text_of("replay"))[1] in result.output
