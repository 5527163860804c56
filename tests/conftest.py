import os
import signal
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import settings
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from spanseal.embedded import Embedded
from spanseal.ledger.database import Database
from spanseal.ledger.postgres import Postgres

from support import postgres, service, wire
from support.books import Books
from support.tampering import SKIPPED
from support.world import World

pytest_plugins = ["support.thrift", "support.warm"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("OTEL_", "SPANSEAL_"))]:
    del os.environ[name]

RESOURCE = Resource.create()  # The default one, which takes a pool of threads to make.

# A shell starts a background job with Ctrl-C ignored, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--gate", choices=["embedded", "json", "http"], default="embedded", help="how bridges reach their gate"
    )


@pytest.fixture(autouse=True)
def _gate(request, monkeypatch):
    if request.config.getoption("--gate") == "json":
        monkeypatch.setattr(Embedded, "gate_for", wire.gate_through_json)
    elif request.config.getoption("--gate") == "http":
        monkeypatch.setattr(Embedded, "gate_for", service.gate_over_http)


def _fail_skips_in_ci(report):
    if report.skipped and (listing := os.environ.get("LIST_SKIPPED")):
        # For a later run to take up. Without the parameters, which may come from the very thing that was missing.
        with Path(listing).open("a") as file:
            file.write(report.nodeid.partition("[")[0] + "\n")
    elif report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"Nothing may be skipped in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    if (report := (yield)).skipped:
        item.stash[SKIPPED] = True
    return _fail_skips_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_skips_in_ci((yield))


@pytest.fixture
def use_provider(monkeypatch):
    """Sets the global tracer provider, which OpenTelemetry's own API allows only once per process."""
    monkeypatch.setattr(trace, "_TRACER_PROVIDER_SET_ONCE", type(trace._TRACER_PROVIDER_SET_ONCE)())

    def current(proxy):
        """A library's module-level tracer would keep the first test's provider, and later tests miss its spans."""
        return (trace._TRACER_PROVIDER or trace.NoOpTracerProvider()).get_tracer(proxy._instrumenting_module_name)

    monkeypatch.setattr(trace.ProxyTracer, "_tracer", property(current))
    return lambda provider: monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)


@pytest.fixture(autouse=True)
def server_clock(monkeypatch):
    """A test moves time by this process's clock, so a PostgreSQL ledger must follow that. Call this to undo it."""
    real = Postgres.now
    monkeypatch.setattr(Postgres, "now", Database.now)
    return lambda: monkeypatch.setattr(Postgres, "now", real)


@pytest.fixture
def skip_ahead(time_machine):
    """Sets this process's clock to some time after the test began, from where it ticks on."""
    began = datetime.now(UTC)
    return lambda **time: time_machine.move_to(began + timedelta(**time), tick=True)


@pytest.fixture
def make_world(tmp_path, monkeypatch, use_provider):
    worlds = []
    monkeypatch.chdir(tmp_path)

    def make(ledger=None):
        provider, exporter = TracerProvider(resource=RESOURCE, shutdown_on_exit=False), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        use_provider(provider)
        folder = tmp_path / f"world{len(worlds)}"
        folder.mkdir()
        worlds.append(World(folder, ledger, provider, exporter))
        return worlds[-1]

    yield make
    for world in worlds:
        world.close()


@pytest.fixture
def world(make_world):
    return make_world()


@pytest.fixture(scope="session")
def _postgres_server():
    server = postgres.Server()
    yield server
    server.remove()


@pytest.fixture
def postgres_server(_postgres_server, _last):
    """The databases that a test makes are dropped after it, and after its worlds have closed."""
    _last.callback(_postgres_server.drop_databases)
    return _postgres_server


@pytest.fixture(autouse=True)
def _last():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(params=["sqlite", "postgres"])
def any_world(request, make_world):
    """`world`, once on each store."""
    on_postgres = request.param == "postgres"
    return make_world(request.getfixturevalue("postgres_server").new_database() if on_postgres else None)


@pytest.fixture(params=[False, True], ids=["plain", "streamed"])
def run(request):
    """Runs an agent to its reply, once plainly and once as a stream."""

    async def run(agent, message="Please help.", **options):
        if request.param:
            return await agent.run(message, stream=True, **options).get_final_response()
        return await agent.run(message, **options)

    return run


@pytest.fixture
def books(world, time_machine):
    return Books(world, time_machine)


@pytest.fixture
def any_books(any_world, time_machine):
    return Books(any_world, time_machine)
