"""A ledger, a tracer provider and a refund agent, all real. Only the model is scripted."""

import json
import os
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import pytest
from agent_framework import Agent
from click.testing import CliRunner
from loopgrid_verify.verifier import verify_bundle

from spanseal import Bridge
from spanseal.cli.main import main
from spanseal.evidence.clock import Clock
from spanseal.ledger.location import Location
from spanseal.ledger.records import Filter
from spanseal.testing import ScriptedClient

ROOT = Path(__file__).parents[2]

POLICY = """\
id: support
version: 3
default: deny
rules:
  - {id: look-ups, tools: ["get_*"], effect: allow}
  - {id: small-refund, tools: [refund], when: args.amount <= 100, effect: allow}
  - {id: large-refund, tools: [refund], when: args.amount > 100, effect: ask, reviewers: ["user:dana"]}
  - {id: no-deleting, tools: ["delete_*"], effect: deny, reason: Nothing is ever deleted.}
"""
ALLOW_ALL = "default: allow\n"


def shared(relative):
    path = ROOT.parent / "shared" / "data" / relative
    if not path.exists():
        pytest.skip(f"the recorded data set {relative} is not beside the checkout")
    return path


def run_program(*arguments, cwd, env=None, timeout=240):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout
    )


def tool_results(client):
    """What the model was told that its calls returned."""
    return [
        item.result for message in client.last_prompt for item in message.contents if item.type == "function_result"
    ]


class World:
    def __init__(self, folder, ledger=None, provider=None, exporter=None, keys="keys"):
        self.folder = folder
        self.ledger = ledger or str(folder / "evidence.db")
        self.keys = folder / keys
        self.location = Location.of(self.ledger, self.keys)
        self.provider, self.exporter = provider, exporter
        self.ran = []
        self.bridges = []
        self.closers = []  # What is closed after the bridges.

        def refund(order: int, amount: float, currency: str = "USD") -> str:
            """Refund an order."""
            self.ran.append(("refund", order, amount, currency))
            return f"refunded {amount}"

        async def get_order(order: int) -> str:
            """Look up an order."""
            self.ran.append(("get_order", order))
            return "delivered"

        def delete_order(order: int) -> str:
            """Delete an order."""
            self.ran.append(("delete_order", order))
            return "deleted"

        self.refund, self.get_order = refund, get_order
        self.tools = [refund, get_order, delete_order]

    def policy(self, text):
        path = self.folder / "policy.yaml"
        path.write_text(text, encoding="utf-8")
        return path

    def bridge(self, policy=POLICY, *, traced=True, **options):
        policy = self.policy(policy) if isinstance(policy, str) else policy
        bridge = Bridge(policy, self.ledger, keys=self.keys, **options)
        self.bridges.append(bridge)
        if traced and self.provider:
            self.provider.add_span_processor(bridge.span_processor)
        return bridge

    def agent(self, bridge, *script, tools=None, before=(), after=(), name="support", **options):
        script = script[0] if len(script) == 1 and callable(script[0]) else script
        middleware = [*before, *(bridge.middleware if bridge else ()), *after]
        client = ScriptedClient(script)
        return Agent(client=client, name=name, tools=tools or self.tools, middleware=middleware, **options)

    def environment(self):
        """For another process that is to use this ledger."""
        return os.environ | {"SPANSEAL_LEDGER": self.ledger, "SPANSEAL_KEYS": str(self.keys)}

    def flush(self):
        for bridge in self.bridges:
            bridge.span_processor.force_flush()

    def close(self):
        for bridge in self.bridges:
            bridge.close()
        while self.closers:
            self.closers.pop()()

    def decisions(self, kind="tool", **wanted):
        self.flush()
        with self.location.read() as records:
            return list(records.entries(Filter(kind=kind, **wanted)))

    def statuses(self, kind="tool"):
        return [entry.status for entry in self.decisions(kind)]

    def events(self, entry):
        """The bodies of a decision's events. `entry` may be its id."""
        self.flush()
        with self.location.read() as records:
            return [event.body for event in records.events(records.entry(getattr(entry, "decision_id", entry)))]

    def types(self, entry):
        return [body.event_type for body in self.events(entry)]

    def payloads(self, entry, event_type):
        return [body.payload for body in self.events(entry) if body.event_type == event_type]

    def spans(self, prefix=""):
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith(prefix)]

    def sql(self, statement, *parameters):
        """Reads or edits the database behind the product's back."""
        self.flush()
        with closing(self.location.database(writable=True)) as database, database.transaction("write"):
            return database.run(statement, *parameters)

    def keep_time(self):
        """As if the ledger had been in use up to now, so that it believes the clock that a test has moved."""
        self.sql("UPDATE head SET clock = ?", msgspec.msgpack.encode(Clock.at(datetime.now(UTC))))

    def stored_bytes(self):
        self.flush()
        return b"".join(path.read_bytes() for path in self.folder.glob("evidence.db*") if not path.name.endswith("shm"))

    def cli(self, *arguments, locate=True, **options):
        """Runs a command in this process. A traceback fails the test."""
        self.flush()
        where = ["--ledger", self.ledger, "--keys", str(self.keys)] if locate else []
        return CliRunner().invoke(main, [*map(str, arguments), *where], catch_exceptions=False, **options)

    def cli_json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)

    def assert_verifies(self):
        result = self.cli("verify")
        assert result.exit_code == 0, result.output

    def export(self, entry):
        decision_id = getattr(entry, "decision_id", entry)
        path = self.folder / f"{decision_id}.zip"
        result = self.cli("export", decision_id, "-o", path, "--force")
        assert result.exit_code == 0, result.output
        return path

    def assert_bundles_verify(self):
        """Both verifiers accept the bundle of every decision in the ledger."""
        entries = self.decisions(kind=None)
        assert entries
        for entry in entries:
            self.assert_bundle_verifies(self.export(entry))

    def assert_bundle_verifies(self, path):
        theirs = verify_bundle(str(path))
        assert (theirs["valid"], theirs["bundle_integrity"]["status"]) == (True, "attested"), theirs["failures"]
        assert theirs["warnings"] == []
        ours = self.cli("verify", path)
        assert ours.exit_code == 0, ours.output
