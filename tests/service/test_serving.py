"""The service when it restarts, loses a reply, is one of several, or is asked too much."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from spanseal import Bridge, LedgerUnavailable, NotRecorded
from spanseal.client import line, remote
from spanseal.evidence.events import new_id
from spanseal.gate import sweeping
from spanseal.protocol import wire
from spanseal.service import callers
from spanseal.testing import call

from support.plain import denial
from support.service import Process, Served
from support.waiting import until
from support.world import POLICY

COUNTED = """
default: allow
facts: [{id: left, tools: [get, refund], key: args.order, value: result.left}]
rules:
  - {id: paid, tools: [refund], when: "args.amount > facts.left[args.order]", effect: deny}
  - {id: tainted, tools: [mail], when: "'get' in history", effect: deny}
limits: [{id: cap, tools: [ping], per: workspace, max: 3}]
"""


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_SECONDS", 0.1)


async def test_a_run_with_one_call_waits_for_two_requests_and_sends_no_content(served, monkeypatch):
    world, bridge, sent, post = served.world, served.bridge(), [], line.Line.post
    monkeypatch.setattr(remote, "SEND_DELAY_SECONDS", 600)
    monkeypatch.setattr(line.Line, "post", lambda self, *request: sent.append(request[:2]) or post(self, *request))
    await world.agent(bridge, call("get_order", order=7), "It is here.").run("Where is my parcel?")

    assert [path for path, _ in sent] == ["/v1/authorize", "/v1/finish"]
    assert (world.statuses(), world.statuses("run")) == (["executed"], ["completed"])
    assert not [word for word in (b"parcel", b"delivered", b"It is here") for _, body in sent if word in body]
    assert world.spans("authorize_tool")[0].attributes["loopgrid.decision_id"] == world.decisions()[0].decision_id
    world.assert_verifies()


def test_a_gate_that_is_killed_loses_no_history_and_a_known_result_is_sent_later(world, impatient):
    credential = world.cli_json("clients", "add", "bot")["credential"]
    with Process(world, COUNTED) as first, Bridge(gate=first.url, credential=credential) as bridge, bridge.run():
        denial(bridge, "get", {"left": 100}, order=1)
        with (  # noqa: PT012
            pytest.raises(NotRecorded, match="is kept"),
            bridge.authorize("refund", {"order": 1, "amount": 100}) as permit,
        ):
            permit.result = {"left": 0}
            first.stop(signal.SIGKILL)
        with pytest.raises(LedgerUnavailable, match="did not answer"):
            denial(bridge, "ping")
        assert not bridge.health()

        with Process(world, COUNTED, port=first.port) as second:
            assert "paid" in denial(bridge, "refund", order=1, amount=100)
            assert "tainted" in denial(bridge, "mail")
            assert (bridge.health().ok, httpx.get(f"{second.url}/healthz", trust_env=False).json()) == (
                True,
                {"ok": True},
            )
            assert second.stop() == 0
    assert world.statuses() == ["executed", "executed", "denied", "denied"]
    world.assert_verifies()


@pytest.mark.parametrize("lost", ["/v1/authorize", "/v1/finish"])
def test_a_reply_that_is_lost_neither_doubles_nor_loses_a_call(any_world, monkeypatch, lost):
    bridge, post, seen = Served(any_world, COUNTED).bridge(), line.Line.post, []

    def every_other(self, path, *rest):
        reply = post(self, path, *rest)
        seen.append(path)
        if path == lost and seen.count(lost) % 2:
            raise self._unreached("the line broke", True)
        return reply

    monkeypatch.setattr(line.Line, "post", every_other)
    with bridge.run():
        assert [denial(bridge, "ping") is None for _ in range(4)] == [True, True, True, False]
    assert (any_world.statuses(), any_world.statuses("run")) == (["executed"] * 3 + ["denied"], ["completed"])
    any_world.assert_verifies()


def test_a_call_whose_answer_never_comes_does_not_run_and_gives_back_its_share(world, monkeypatch, impatient):
    bridge, post = Served(world, COUNTED).bridge(), line.Line.post

    def never_answered(self, path, *rest):
        post(self, path, *rest)
        raise self._unreached("it is too slow", True)

    with monkeypatch.context() as patched:
        patched.setattr(line.Line, "post", never_answered)
        with pytest.raises(LedgerUnavailable, match="too slow"):
            denial(bridge, "ping")
    assert [denial(bridge, "ping") is None for _ in range(4)] == [True, True, True, False]
    assert world.statuses()[0] == "skipped"


def test_an_id_serves_one_call_once(served):
    credential, request = served.credential(), {"id": "1", "tool": {"name": "get_order"}, "arguments": {"order": 1}}
    first, again = (served.post(credential, "authorize", **request).json()["answer"] for _ in range(2))
    assert (first["effect"], again["decision_id"]) == ("allow", first["decision_id"])
    assert served.post(credential, "authorize", **request | {"arguments": {"order": 2}}).status_code == 400
    assert [served.post(credential, "finish", call="1", status="executed").status_code for _ in range(2)] == [200, 200]
    assert served.post(credential, "authorize", **request).status_code == 403
    served.post(credential, "give-up", call="2", because="failed")  # It overtook its request.
    assert served.post(credential, "authorize", **request | {"id": "2"}).status_code == 403
    assert served.world.statuses() == ["executed"]


def test_a_call_that_is_never_reported_ends_as_unknown_and_takes_a_late_result(any_world, skip_ahead, monkeypatch):
    monkeypatch.setattr(sweeping, "SWEEP_INTERVAL_SECONDS", 0)
    world, served = any_world, Served(any_world)
    credential, request = served.credential(), {"tool": {"name": "get_order"}, "arguments": {}}
    served.post(credential, "authorize", id="1", **request)
    skip_ahead(minutes=61)
    world.keep_time()
    served.post(credential, "authorize", id="2", **request)
    assert world.statuses() == ["unknown", "started"]
    served.post(credential, "finish", call="1", status="executed")
    assert world.statuses() == ["executed", "started"]
    world.assert_verifies()


def test_several_gates_on_one_postgresql_answer_as_one(make_world, postgres_server, monkeypatch):
    world, post, turn = make_world(postgres_server.new_database()), line.Line.post, iter(range(10**6))
    gates = [Served(world, COUNTED) for _ in range(3)]
    bridge, prefixes = gates[0].bridge(), [httpx.URL(gate.url).path for gate in gates]

    def balanced(self, path, *rest):
        each = self.anew()
        each._prefix = prefixes[next(turn) % 3]
        try:
            return post(each, path, *rest)
        finally:
            each.close()

    monkeypatch.setattr(line.Line, "post", balanced)

    def one_run(_):
        with bridge.run():
            denial(bridge, "get", {"left": 10}, order=1)
            return [
                denial(bridge, tool, order=1, amount=amount) is None
                for tool, amount in (("refund", 11), ("refund", 10), ("mail", 0), ("ping", 0))
            ]

    with ThreadPoolExecutor(6) as pool:
        runs = list(pool.map(one_run, range(6)))
    assert sorted(runs) == [[False, True, False, False]] * 3 + [[False, True, False, True]] * 3
    assert world.statuses("run") == ["completed"] * 6
    assert world.cli("verify", "--strict").exit_code == 0


def test_conditions_see_the_agents_files_and_never_the_gates(world, monkeypatch, tmp_path):
    policy = "rules: [{id: inside, tools: [read], when: \"path_inside(args.path, 'work')\", effect: allow}]"
    credential = world.cli_json("clients", "add", "bot")["credential"]
    for folder in (tmp_path, world.folder):  # The agent's, and the gate's.
        (folder / "work").mkdir()
    (tmp_path / "work" / "ours").symlink_to("/etc")
    (world.folder / "work" / "theirs").symlink_to("/etc")
    with Process(world, policy) as gate, Bridge(gate=gate.url, credential=credential) as bridge:
        assert [denial(bridge, "read", path=f"work/{name}/passwd") is None for name in ("ours", "theirs")] == [
            False,
            True,
        ]
        request = {"id": "1", "tool": {"name": "read"}, "arguments": {"path": "work/a"}}
        silent = httpx.post(
            f"{gate.url}/v1/authorize",
            json={"request": request},
            headers={"Authorization": f"Bearer {credential}"},
            trust_env=False,
        )
        assert silent.json()["answer"]["effect"] == "refuse"


def test_a_result_that_is_too_large_to_send_makes_its_facts_unknown(world, monkeypatch):
    monkeypatch.setattr(remote, "_MAX_MESSAGE_BYTES", 5000)
    bridge = Served(world, COUNTED).bridge()
    with bridge.run():
        denial(bridge, "get", {"left": 100}, order=1)
        assert denial(bridge, "refund", {"left": 0, "log": "x" * 6000}, order=1, amount=100) is None
        assert "paid" in denial(bridge, "refund", order=1, amount=100)
        assert "can be sent to the gate" in denial(bridge, "ping", text="x" * 6000)


async def test_bodies_open_runs_and_waits_are_bounded_for_each_client(served, monkeypatch):
    monkeypatch.setattr(wire, "MAX_BODY_BYTES", 2000)
    monkeypatch.setattr(callers, "MAX_OPEN_RUNS", 2)
    monkeypatch.setattr(callers, "MAX_WAITS", 1)
    credential, other = served.credential(), served.credential("other")
    request = {"tool": {"name": "refund"}, "arguments": {"amount": 500}}
    asked = served.post(credential, "authorize", id="0", **request).json()["answer"]["decision_id"]
    assert served.post(credential, "authorize", id="x" * 2000, **request).status_code == 413

    runs = [{"type": "RunBegan", "decision_id": new_id("dec")} for _ in range(3)]
    in_third = request | {"run": {"decision_id": runs[2]["decision_id"]}}
    refused = served.post(credential, "authorize", runs, id="1", **in_third)
    assert (refused.status_code, "has 2 open runs" in refused.text, len(served.world.decisions("run"))) == (
        429,
        True,
        2,
    )
    assert served.post(other, "authorize", id="1", **request).status_code == 200
    assert (
        served.post(credential, "authorize", [runs[0] | {"type": "RunEnded"}, runs[2]], id="1", **in_third).status_code
        == 200
    )

    bridge = served.bridge(credential=credential)
    waits = [asyncio.create_task(bridge.approvals.wait(asked)) for _ in range(2)]
    (first,), (second,) = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    assert "1 calls that wait" in str(first.exception())
    served.world.cli("approvals", "approve", asked, "--reviewer", "user:dana")
    assert (await second).status == "approved"


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"request": 1}', b'{"request": {"id": "1", "id": "2"}}', b"[" * 100_000, b'{"request": {"id": NaN}}',
     b'{"request": {"id": "1", "tool": {"name": "t"}, "arguments": ["zorkmid"]}}',
     b'{"request": {"id": "1", "tool": {"name": "t"}, "arguments": {"a": {"$number": "zorkmid"}}}}'],
    ids=range(8),
)  # fmt: skip
def test_a_malformed_message_is_refused_without_being_quoted(served, body):
    headers = {"Authorization": f"Bearer {served.credential()}"}
    reply = httpx.post(f"{served.url}/v1/authorize", content=body, headers=headers, trust_env=False)
    assert (reply.status_code, "zorkmid" in reply.text, served.world.decisions()) == (400, False, [])


def test_a_clean_shutdown_does_not_end_a_call_that_waits(world):
    credential = world.cli_json("clients", "add", "bot")["credential"]
    with (
        Process(world) as first,
        Bridge(gate=first.url, credential=credential, ask_timeout=120) as bridge,
        ThreadPoolExecutor() as pool,
    ):
        waiting = pool.submit(denial, bridge, "refund", amount=500)
        until(lambda: world.statuses() == ["pending"])
        assert first.stop() == 0
        world.cli("approvals", "approve", world.decisions()[0].decision_id, "--reviewer", "user:dana")
        with Process(world, POLICY, port=first.port):
            assert waiting.result() is None


def test_beyond_loopback_it_needs_tls_and_a_client_checks_the_certificate(world, monkeypatch):
    refused = world.cli("gate", "--policy", world.policy(POLICY), "--host", "0.0.0.0")
    assert (refused.exit_code, "in the clear" in refused.output) == (2, True)

    key, name, now = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string("CN=localhost"),
        datetime.now(UTC),
    )
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(days=1), now + timedelta(days=1))
    certificate = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False).sign(
        key, hashes.SHA256()
    )
    pem, private = world.folder / "tls.pem", world.folder / "tls.key"
    pem.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    private.write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    credential = world.cli_json("clients", "add", "bot")["credential"]
    with Process(world, POLICY, "--tls-cert", pem, "--tls-key", private) as gate:
        url = f"https://localhost:{gate.port}"
        with pytest.raises(LedgerUnavailable, match="is not trusted"):
            Bridge(gate=url, credential=credential)
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        monkeypatch.setenv("SPANSEAL_CREDENTIAL", credential)
        with Bridge(gate=url) as bridge:
            assert [denial(bridge, "get_order") for _ in range(2)] == [None, None]


@pytest.mark.parametrize("status", [200, 403])
def test_records_outlast_an_answer_that_is_not_the_gates(world, monkeypatch, status):
    bridge = Served(world, COUNTED).bridge()
    with monkeypatch.context() as patched:
        patched.setattr(line.Line, "post", lambda *_: (status, b"<html>Sign in</html>"))
        with pytest.raises(LedgerUnavailable, match="not as a gate does"), bridge.run():
            denial(bridge, "ping")
    assert (denial(bridge, "other"), world.statuses("run")) == (None, ["failed"])


def test_a_result_that_a_proxy_refuses_holds_up_no_later_call_and_leaves_its_fact_unknown(world, monkeypatch):
    bridge, post = Served(world, COUNTED).bridge(), line.Line.post

    def small_only(self, path, body, gives_up_at):
        return (413, b"<html>Too large</html>") if len(body) > 10_000 else post(self, path, body, gives_up_at)

    monkeypatch.setattr(line.Line, "post", small_only)
    with bridge.run():
        denial(bridge, "get", {"left": 100}, order=1)
        with pytest.raises(NotRecorded), bridge.authorize("get", {"order": 1}) as permit:
            permit.result = {"left": 0, "notes": "x" * 10_000}
        until(lambda: world.statuses() == ["executed"] * 2)
        assert denial(bridge, "refund", order=1, amount=100)
        assert denial(bridge, "ping") is None
