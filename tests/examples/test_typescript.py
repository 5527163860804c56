"""The TypeScript example, against the gate service."""

import json
import os
import shutil
import subprocess

import pytest

from support.backends import program
from support.service import Served
from support.world import ROOT

PAYING = """
import { pay } from "./payments.js";
for (const [warrant, refund] of JSON.parse(process.argv[2])) console.log(await pay(warrant, refund).catch(String));
"""


@pytest.fixture
def example(world):
    modules = program("typescript/installed").with_name("node_modules")
    if not (node := shutil.which("node")):
        pytest.skip("Node.js is not installed")
    ignored = shutil.ignore_patterns("node_modules")
    folder = shutil.copytree(ROOT / "examples" / "typescript", world.folder / "example", ignore=ignored)
    (folder / "node_modules").symlink_to(modules)
    (folder / "paying.ts").write_text(PAYING)
    served = Served(world, folder / "policy.yaml")
    credential = served.credential("bot", "--audiences", "payments")

    def run(*arguments):
        env = os.environ | {"SPANSEAL_GATE": served.url, "SPANSEAL_CREDENTIAL": credential}
        command = [node, "--import", "tsx", *arguments]
        result = subprocess.run(command, cwd=folder, env=env, capture_output=True, encoding="utf-8", timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    return run, served.bridge(credential=credential)


def test_it_gates_its_calls_and_pays_only_what_a_warrant_covers(world, example):
    run, _ = example
    paid, refused, changed = run("agent.ts")
    assert (paid, changed) == ("Paid 19.99 on order 42.", "The warrant is for another call.")
    assert (refused.startswith("Not run: "), world.statuses()) == (True, ["executed", "denied", "failed"])
    world.assert_verifies()


def test_it_takes_a_python_agents_warrant_once_whatever_the_arguments_hold(example):
    run, bridge = example
    refund = {"order": 2**53 - 1, "amount": 1e-7, "$number": "1", "\U0001f600": [5.0, None], "\ufb33": "\u2028\x7f\n"}
    with bridge.authorize("refund", refund) as permit:
        first, again = run("paying.ts", json.dumps([[permit.warrant, refund]] * 2))
    assert (first, again) == (f"Paid 1e-7 on order {2**53 - 1}.", "Error: The warrant was used before.")
