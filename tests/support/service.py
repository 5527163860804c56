"""The gate service on loopback: as the real command, or in this process for `--gate http`."""

import asyncio
import json
import os
import secrets
import signal
import subprocess
import sys
import threading
from functools import cache, partial

import httpx
import uvicorn

from spanseal import Bridge
from spanseal.client.remote import RemoteGate
from spanseal.embedded import Embedded
from spanseal.evidence.events import Actor
from spanseal.ledger.state import clients
from spanseal.protocol import messages
from spanseal.service.app import create_app
from spanseal.service.callers import Callers
from spanseal.service.server import listen

from support.world import POLICY

_gate_for = Embedded.gate_for
_apps = {}


class Process:
    """`spanseal gate` on a world's ledger."""

    def __init__(self, world, policy=POLICY, *options, port=0, env=None):
        command = [sys.executable, "-m", "spanseal", "gate", "--policy", world.policy(policy), "--port", port, *options]
        self.process = subprocess.Popen(
            [*map(str, command), "--json"],
            env=world.environment() | (env or {}),
            stdout=subprocess.PIPE,
            cwd=world.folder,
        )
        self.url = json.loads(self.process.stdout.readline())["url"]
        self.port = int(self.url.rpartition(":")[2])

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        self.process.stdout.close()
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.stop(signal.SIGKILL)


class Served:
    """The service's own app, for a world's ledger, on the one server of this process."""

    def __init__(self, world, policy=POLICY, **options):
        self.world, source = world, world.policy(policy) if isinstance(policy, str) else policy
        options = {"signers": (), "core": None, "reload": False, "lock_timeout": 30} | options
        self.embedded = Embedded(source, world.location, "default", **options)
        self.url = serve(self.embedded)
        world.closers.append(self.close)

    def credential(self, name="bot", *options):
        return self.world.cli_json("clients", "add", name, *options)["credential"]

    def bridge(self, name="bot", *options, credential=None, **settings):
        bridge = Bridge(gate=self.url, credential=credential or self.credential(name, *options), **settings)
        self.world.bridges.append(bridge)
        if self.world.provider:
            self.world.provider.add_span_processor(bridge.span_processor)
        return bridge

    def post(self, credential, path, records=(), **request):
        """As a client in another language would."""
        headers = {"Authorization": f"Bearer {credential}"}
        return _http().post(f"{self.url}/v1/{path}", json={"request": request, "records": records}, headers=headers)

    def close(self):
        _apps.pop(self.url.rpartition("/")[2], None)
        self.embedded.close()


def serve(embedded, require_scope=True):
    _apps[name := secrets.token_hex(4)] = create_app(embedded, Callers(embedded, require_scope))
    return f"{_server(os.getpid())}/{name}"


@cache
def _http():
    return httpx.Client(trust_env=False, timeout=60)


@cache
def _server(_pid):
    async def route(scope, receive, send):
        name = scope["path"].split("/")[1]
        await _apps[name](scope | {"root_path": f"/{name}"}, receive, send)

    listener = listen("127.0.0.1", 0, has_tls=False)
    config = uvicorn.Config(
        route, log_config=None, access_log=False, lifespan="off", ws="none", timeout_keep_alive=75, loop="asyncio"
    )
    threading.Thread(target=uvicorn.Server(config).run, args=[[listener]], daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


class _TwoClients(RemoteGate):
    """A test's bridge both proposes and approves. Behind the service that takes two credentials."""

    def __init__(self, embedded, caller):
        url, close = serve(embedded, caller.require_scope), embedded.close
        own, other = (_credential(embedded, caller, role) for role in ("worker", "screens"))
        super().__init__(url, own, 30)
        self._screens = cache(partial(RemoteGate, url, other, 30))

        def close_all():
            self.close()
            if self._screens.cache_info().currsize:
                self._screens().close()
            close()
            _apps.pop(url.rpartition("/")[2], None)

        embedded.close = close_all

    async def ask(self, request):
        if isinstance(request, messages.Review):
            return await (await asyncio.to_thread(self._screens)).ask(request)
        return await super().ask(request)


def _credential(embedded, caller, role):
    """The same for every bridge of a workspace and mode, as for the workers of one application."""
    name = f"{role}-{caller.workspace_id}" + "-observed" * caller.observe
    grant = clients.Grant(
        name=name, role="host", workspace=caller.workspace_id, claims=("*",), audiences=("*",), observe=caller.observe
    )
    credential = f"spanseal_test_{clients.digest(name)}"

    def job(tx):
        if name not in (each.name for each in clients.in_force(tx).values()):
            clients.add(tx, grant, credential, Actor("human", "test"))

    embedded.writer.commit_blocking(job, sync=False)
    return credential


def gate_over_http(embedded, caller):
    return _gate_for(embedded, caller) if caller.name else _TwoClients(embedded, caller)
