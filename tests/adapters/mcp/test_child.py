"""A server's program, on each of the loops that the gateway runs on."""

import asyncio
import os
import sys
from pathlib import Path

import pytest
import uvloop

from spanseal.adapters.mcp.messages import Message
from spanseal.adapters.mcp.upstream import Broken, Program
from spanseal.ledger.database import Database

from support.gateway import BARE

HAS_DESCRIPTOR = """
import json, os, sys
input()
print(json.dumps({"jsonrpc": "2.0", "id": 1, "result": os.path.exists(f"/dev/fd/{sys.argv[1]}")}))
"""


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def ask(request):
    async def exchange(command, params):
        program = Program(command, {}, print)
        try:
            return (await program.ask(Message.of(id=1, method="ping", params=params), print)).get("result")
        finally:
            await program.close()

    with asyncio.Runner(loop_factory=request.param) as runner:
        yield lambda command, **params: runner.run(exchange(command, params))


def test_starting_a_server_does_not_wait_for_the_ledger(world, ask, monkeypatch):
    with world.bridge("default: allow\n").authorize("refund", {}):
        pass
    closed = []
    with monkeypatch.context() as patch:
        patch.setattr(Database, "close", lambda database: closed.append(database))  # It waits for any transaction.
        assert "a" * 1_000_000 in ask(BARE, text="a" * 1_000_000)["line"]
    assert not closed


def test_a_server_gets_no_descriptor_that_the_gateway_inherited(ask):
    with Path(os.devnull).open() as file:
        os.set_inheritable(file.fileno(), True)
        assert ask([sys.executable, "-I", "-S", "-c", HAS_DESCRIPTOR, str(file.fileno())]) is False


def test_a_server_that_ends_or_cannot_be_started_says_so(ask, tmp_path):
    with pytest.raises(Broken, match="could not be started: No such file"):
        ask([str(tmp_path / "missing")])
    with pytest.raises(Broken, match="has ended"):
        ask([sys.executable, "-I", "-S", "-c", ""])
