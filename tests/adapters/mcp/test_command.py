"""`spanseal mcp` itself, between the protocol's own clients and reference servers."""

import asyncio
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from spanseal.adapters.mcp.upstream import Program

from support.backends import program
from support.gateway import BARE, STATELESS, command, listening, node, piped, text_of
from support.mcp import SERVER
from support.service import Served

FILES = """\
default: deny
rules:
  - {id: reading, tools: [read_text_file, echo, get-env], when: "server == 'shop'", effect: allow}
  - {id: no-writing, tools: [write_file], effect: deny}
"""


def output_of(world, arguments, **variables):
    (home := world.folder / "home").mkdir(exist_ok=True)
    environment = os.environ | {"HOME": str(home), "MCP_INSPECTOR_SECRET_STORE": "memory"} | variables
    ran = subprocess.run(arguments, env=environment, cwd=home, capture_output=True, text=True, timeout=200)
    assert ran.stdout, ran.stderr
    return json.loads(ran.stdout)


def typescript(world, calls, *server, **variables):
    client = [program("mcp/node/bin/node"), program("mcp/client.js"), json.dumps(calls), *server]
    return output_of(world, client, **variables)


def test_the_typescript_client_reaches_a_reference_server_through_the_gate_service(world):
    (folder := world.folder / "files").mkdir()
    (folder / "a.txt").write_text("Hello.")
    served, server = Served(world, FILES), [*node("server-filesystem"), str(folder)]
    secrets = {
        "SPANSEAL_GATE": served.url,
        "SPANSEAL_CREDENTIAL": served.credential("desk", "--subjects", "user:alice"),
    }
    calls = [["read_text_file", {"path": f"{folder}/a.txt"}], ["write_file", {"path": f"{folder}/b", "content": ""}]]
    *through, denied = typescript(world, calls, *command(world, "--", *server, policy=None), **secrets)
    assert through == typescript(world, calls[:1], *server)
    assert (denied["isError"], (folder / "b").exists()) == (True, False)
    assert [(each.subject, each.status) for each in world.decisions()] == [
        ("user:alice", "executed"),
        ("user:alice", "denied"),
    ]
    world.assert_verifies()


def test_the_inspector_and_the_typescript_client_reach_a_reference_server_over_http(world):
    gateway = command(world, "--listen", 0, "--json", "--", *node("server-everything"), "stdio", policy=FILES)
    with listening(gateway, env={"PYTHONPATH": os.environ.get("PYTHONPATH", ""), "SPANSEAL_CREDENTIAL": "ours"}) as url:
        inspector = [program("mcp/node/bin/node"), program("mcp/node_modules/.bin/mcp-inspector"), "--cli", url]
        said = output_of(
            world, [*inspector, "--method", "tools/call", "--tool-name", "echo", "--tool-arg", "message=hi"]
        )
        assert said["content"] == [{"type": "text", "text": "Echo: hi"}]
        _, seen, denied = typescript(world, [["get-env", {}], ["get-sum", {"a": 1, "b": 2}]], url)
        variables = json.loads(seen["content"][0]["text"])
        assert ("PYTHONPATH" in variables, "SPANSEAL_CREDENTIAL" in variables, denied["isError"]) == (True, False, True)
    assert world.statuses() == ["executed", "executed", "denied"]


def test_piped_requests_are_answered_and_nothing_else_is_printed(world):
    params = {"name": "get_order", "_meta": {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}}
    lines = [{"jsonrpc": "2.0", "id": n, "method": "tools/call", "params": params} for n in (1, 2)]
    text = "".join(f"{json.dumps(line)}\r\n\n" for line in lines)
    ran = subprocess.run(command(world, "--", *BARE), input=text, capture_output=True, text=True, timeout=200)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert sorted(json.loads(line)["id"] for line in ran.stdout.splitlines()) == [1, 2]
    assert [(each.status, each.trace_id) for each in world.decisions()] == [("executed", "a" * 32)] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "either the server's command"),
        (["no-such-program"], "no program no-such-program"),
        (["--upstream", "somewhere"], "must begin with http"),
        (["--gate", "somewhere", *BARE], "either --policy"),
    ],
)
def test_a_wrong_start_says_why(world, options, message):
    result = world.cli(*command(world, *options)[3:], locate=False)
    assert (result.exit_code, message in result.stderr, Path(world.ledger).exists()) == (2, True, False)


def test_without_an_identity_provider_it_listens_only_on_loopback(world):
    # Any but the usual names of loopback is refused. This one would stay on the machine even if it were not.
    result = world.cli(*command(world, "--listen", 0, "--host", "127.1", *BARE)[3:], locate=False)
    assert (result.exit_code, "subject_identity" in result.stderr) == (2, True)


async def test_pins_that_were_recorded_beforehand_hold_at_the_gateway(world):
    server = [sys.executable, SERVER, "Searches.", "annotations"]
    where = ["--ledger", world.ledger, "--keys", world.keys]
    recorded = await asyncio.to_thread(world.cli, "pins", "record", "shop", *where, "--", *server, locate=False)
    assert recorded.exit_code == world.cli("pins", "accept", "shop", "--reviewer", "user:dana", "--yes").exit_code == 0
    async with piped(world.bridge("default: allow\npins: mcp\n"), partial(Program, server, os.environ)) as client:
        assert [text_of(await client.call("search", {"query": "a"}, _meta=STATELESS)) for _ in "12"] == ["changed"] * 2
