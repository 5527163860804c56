"""Real backends, the Collector and `spanseal serve`, and a scripted HTTP server, each on free loopback ports."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import pytest

from support.postgres import free_port
from support.waiting import until
from support.world import ROOT

_JAEGER_ADDRESSES = (
    *("query.http-server.host-port", "query.grpc-server.host-port", "admin.http.host-port", "http-server.host-port"),
    *("collector.http-server.host-port", "collector.zipkin.host-port", "collector.grpc-server.host-port"),
    *(f"processor.{name}.server-host-port" for name in ("zipkin-compact", "jaeger-compact", "jaeger-binary")),
)
MLFLOW_OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_MODEL_CATALOG_URI": ""}


def program(relative):
    path = ROOT / ".tools" / relative
    if not path.exists():
        pytest.skip(f"{path.name} is not installed: run `make backends`")
    return path


def run_with(python, world, *arguments, **variables):
    """Runs a program on this checkout's source and the world's ledger, in any environment."""
    env = world.environment() | {"PYTHONPATH": str(ROOT / "src")} | variables
    return subprocess.run([python, *arguments], cwd=world.folder, env=env, capture_output=True, text=True, timeout=240)


def fetch_when(url, ready=lambda response: True, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if (response := httpx.get(url)).is_success and ready(response):
                return response
        time.sleep(0.1)
    raise AssertionError(f"{url} did not give the expected answer")


@contextmanager
def running(command, **options):
    """Ends the process and its children."""
    with subprocess.Popen(list(map(str, command)), start_new_session=True, text=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def jaeger(folder, port, viewer_url):
    """Under the base path /jaeger, with the shipped link patterns. Yields its address and its Zipkin endpoint."""
    links = (ROOT / "collector-config" / "jaeger-ui.json").read_text()
    (folder / "ui.json").write_text(links.replace("http://localhost:8640", viewer_url))
    ports = {name: free_port() for name in _JAEGER_ADDRESSES} | {"query.http-server.host-port": port}
    ports["reporter.grpc.host-port"] = ports["collector.grpc-server.host-port"]
    command = [program("jaeger/bin/jaeger-all-in-one"), "--query.ui-config=ui.json", "--query.base-path=/jaeger"]
    command += (f"--{name}=127.0.0.1:{number}" for name, number in ports.items())
    own_spans = {"JAEGER_DISABLED": "true", "JAEGER_AGENT_HOST": "127.0.0.1"}
    own_spans["JAEGER_AGENT_PORT"] = str(ports["processor.jaeger-compact.server-host-port"])
    with (folder / "jaeger.log").open("w") as log, running(command, cwd=folder, env=own_spans, stderr=log):
        fetch_when(f"http://127.0.0.1:{port}/jaeger/api/services", seconds=30)
        yield f"http://127.0.0.1:{port}/jaeger", f"http://127.0.0.1:{ports['collector.zipkin.host-port']}/api/v2/spans"


@contextmanager
def _with_shipped_file(name, shipped, folder, changes, **variables):
    """Runs a Collector or Jaeger 2 on a file of collector-config/, with `changes` merged over it. Yields its log."""
    path, own = folder / f"{name}.json", {"host": "127.0.0.1", "port": free_port()}
    telemetry = {"metrics": {"readers": [{"pull": {"exporter": {"prometheus": own}}}]}}
    path.write_text(json.dumps(changes | {"service": changes.get("service", {}) | {"telemetry": telemetry}}))
    command = [program(f"peers/{name}"), f"--config={ROOT / 'collector-config' / shipped}", f"--config={path}"]
    log = folder / f"{name}.log"
    with log.open("w") as file, running(command, cwd=folder, env=variables, stdout=file, stderr=file) as process:
        until(lambda: "Everything is ready" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield log


def _listen():
    return {"endpoint": f"127.0.0.1:{free_port()}"}


@contextmanager
def jaeger2(folder):
    """Yields its address, and where it takes OTLP by gRPC."""
    otlp, query = _listen(), {"http": _listen(), "grpc": _listen()}
    query["ui"] = {"config_file": str(ROOT / "collector-config" / "jaeger-ui.json")}
    changes = {"receivers": {"otlp": {"protocols": {"grpc": otlp}}}, "extensions": {"jaeger_query": query}}
    own_spans = {"OTEL_TRACES_SAMPLER": "always_off", "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{otlp['endpoint']}"}
    with _with_shipped_file("jaeger2", "jaeger.yaml", folder, changes, **own_spans):
        yield f"http://{query['http']['endpoint']}", otlp["endpoint"]


@contextmanager
def collector(folder, jaeger_otlp, pipelines=None, **variables):
    """Yields the addresses `http`, `grpc` and `metrics`, and the `log` into which it prints each log record."""
    protocols, metrics = {"grpc": _listen(), "http": _listen()}, _listen()
    exporters = {"prometheus": metrics, "debug": {"verbosity": "detailed", "use_internal_logger": False}}
    changes = {"receivers": {"otlp": {"protocols": protocols}}, "exporters": exporters}
    changes["service"] = {"pipelines": pipelines} if pipelines else {}
    addresses = {name: f"http://{at['endpoint']}" for name, at in (protocols | {"metrics": metrics}).items()}
    variables["JAEGER_OTLP"] = jaeger_otlp
    with _with_shipped_file("collector", "collector.yaml", folder, changes, **variables) as log:
        yield SimpleNamespace(log=log, **addresses)


@contextmanager
def zipkin(folder):
    jar, port = program("zipkin/zipkin-server-slim.jar"), free_port()
    if not (java := shutil.which("java")):
        pytest.skip("Java is not installed")
    command = [java, "-XX:TieredStopAtLevel=1", "-jar", jar, f"--armeria.ports[0].port={port}"]
    command += ["--armeria.ports[0].ip=127.0.0.1", "--armeria.ports[0].protocols[0]=http"]
    with (folder / "zipkin.log").open("w") as log, running(command, cwd=folder, env={}, stdout=log, stderr=log):
        fetch_when(f"http://127.0.0.1:{port}/health")
        yield f"http://127.0.0.1:{port}"


@contextmanager
def mlflow(folder):
    port = free_port()
    command = [program("mlflow/bin/mlflow"), "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command.append("--backend-store-uri=sqlite:///mlflow.db")
    env = os.environ | MLFLOW_OFFLINE | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (folder / "mlflow.log").open("w") as log, running(command, cwd=folder, env=env, stdout=log, stderr=log):
        fetch_when(f"http://127.0.0.1:{port}/health")
        yield f"http://127.0.0.1:{port}"


@contextmanager
def viewer(world, *flags, **variables):
    world.flush()
    command = [sys.executable, "-m", "spanseal", "serve", "--port=0", *flags]
    with running(command, env=world.environment() | variables, stdout=subprocess.PIPE) as process:
        yield process.stdout.readline().split()[1].rstrip("/")


class Scripted(ThreadingHTTPServer):
    """Answers from `pages`, as {path: (status, headers, body)}, and keeps each request as (path, headers, body)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.pages, self.requests = f"http://127.0.0.1:{self.server_port}", {}, []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def serve(self, path, body):
        self.pages[path] = (200, {"Content-Type": "application/json"}, body)

    @property
    def paths(self):
        return [path for path, _, _ in self.requests]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(
            (self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"] or 0)))
        )
        status, headers, body = self.server.pages.get(self.path, (404, {}, json.dumps({"data": None})))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body.encode())}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass
