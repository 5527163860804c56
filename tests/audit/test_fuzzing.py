"""Mangled files get an answer or a clear refusal, in bounded time and memory. FUZZ_SEED and FUZZ_ROUNDS try more."""

import json
import os

import pytest

from support.conversations import LINE
from support.thrift import THOROUGH
from support.traces import as_jaeger, jaeger_json, otlp_json, support_chat
from support.world import POLICY, ROOT, run_program

ROUNDS = os.environ.get("FUZZ_ROUNDS", 400 if THOROUGH else 150)
EVERY_KEY = """\
id: support
version: 3
default: deny
pins: mcp
hosted_tools: deny
identity: {issuer: "https://login.example.com", audience: console, jwks: "https://login.example.com/keys", claim: sub}
prices: {small: {input: 0.5, output: 1.5}}
rule_sets: [{use: destructive-commands, tools: [shell], argument: command}]
rules:
  - {id: small, tools: [refund], subjects: ["user:*"], when: "!has(args.amount)", effect: allow, reason: Small.}
  - {id: large, tools: ["re*"], effect: ask, reviewers: ["user:dana"], expires: 4h, assurance: verified}
limits:
  - {id: daily, tools: [refund], per: subject, window: 24h, sum: size(args), max: 500}
  - {id: runaway, per: run, max: 20}
"""


@pytest.mark.parametrize("sample", ["policy", "conversations", "trace from Jaeger", "trace in OTLP", "bundle"])
async def test_a_mangled_file_never_gives_a_traceback(world, sample):
    entry, _ = await support_chat(world)
    world.policy(POLICY)
    samples = {
        "policy": EVERY_KEY.encode(),
        "conversations": LINE.encode(),
        "trace from Jaeger": jaeger_json(as_jaeger(world.spans())).encode(),
        "trace in OTLP": otlp_json(world, world.spans()).encode(),
        "bundle": world.export(entry).read_bytes(),
    }
    (world.folder / "sample").write_bytes(samples[sample])
    arguments = sample.split()[0], "sample", ROUNDS, os.environ.get("FUZZ_SEED", "1")

    result = run_program(ROOT / "tests/programs/fuzz.py", *arguments, cwd=world.folder, env=world.environment())

    assert result.returncode == 0, result.stderr[-3000:]
    statuses = json.loads(result.stdout)
    assert {"0", "2"} <= statuses.keys() <= {"0", "1", "2"}
    assert statuses["0"] > 10  # Enough inputs stayed readable to reach the code behind the parser.
