"""What an operator meets on taking an embedded application to the gate service."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urljoin

import httpx
import pytest

from spanseal import Bridge, Pending, PolicyError
from spanseal.errors import BadInput

from support.plain import denial
from support.service import Served
from support.world import POLICY


def deferred_refund(bridge):
    with bridge.acting_for("user:alice"), bridge.run(agent="support", conversation="ticket-7"):
        try:
            with bridge.authorize("refund", {"amount": 900}, on_ask="defer") as permit:
                return "ran" if permit.warrant else "no warrant", permit.decision_id
        except Pending as pending:
            return "waits", pending.decision_id


def test_a_call_that_was_deferred_before_the_move_runs_once_after_it(any_world):
    world, policy = any_world, POLICY + "warrants: [{tools: [refund], audience: payments}]\n"
    _, asked = deferred_refund(world.bridge(policy))
    world.close()
    served = Served(world, policy)
    bridge, other = (served.bridge(name, "--audiences", "payments") for name in ("bot", "other"))
    assert deferred_refund(bridge) == ("waits", asked)
    world.cli("approvals", "approve", asked, "--reviewer", "user:dana")
    assert deferred_refund(bridge) == ("ran", asked)
    outcomes, ids = zip(deferred_refund(bridge), deferred_refund(other), strict=True)
    assert (outcomes, len({asked, *ids})) == (("waits", "waits"), 3)
    world.assert_verifies()


def test_a_call_goes_on_waiting_behind_a_proxy_that_cuts_off_long_requests(served):
    credential, cuts = served.credential(), []

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if b'"until":"' in body:
                cuts.append(reply := httpx.Response(504))
                if len(cuts) == 2:
                    served.world.cli(
                        "approvals", "approve", served.world.decisions()[0].decision_id, "--reviewer", "user:dana"
                    )
            else:
                reply = httpx.post(
                    served.url + self.path, content=body, headers=dict(self.headers), trust_env=False, timeout=60
                )
            self.send_response_only(reply.status_code)
            self.end_headers()
            self.wfile.write(reply.content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            with (
                Bridge(gate=f"http://127.0.0.1:{proxy.server_port}", credential=credential) as bridge,
                bridge.authorize("refund", {"amount": 900}, ask_timeout=120),
            ):
                pass
        finally:
            proxy.shutdown()
    assert (served.world.statuses(), len(cuts)) == (["executed"], 2)


def test_the_gate_logs_once_where_a_python_policy_failed_and_quotes_no_value(world, caplog):
    class Owners:
        def decide(self, call):
            return {}[call.args["order"]]

    bridge = Served(world, Owners()).bridge()
    for _ in range(2):
        with pytest.raises(PolicyError):
            denial(bridge, "refund", order="SECRET")
    line = Owners.decide.__code__.co_firstlineno + 1
    assert caplog.messages == [f"The policy failed with KeyError.\n  {__file__}:{line}"]


def test_show_names_the_client(served):
    assert denial(served.bridge("laptop"), "get_order") is None
    assert "Client     laptop\n" in served.world.cli("show", served.world.decisions()[0].decision_id).stdout


def test_the_openapi_document_keeps_the_path_that_it_is_served_under(served):
    (server,) = httpx.get(address := f"{served.url}/openapi.json", trust_env=False).json()["servers"]
    assert urljoin(address, server["url"]) == f"{served.url}/"


def test_a_credential_that_was_saved_badly_is_not_called_revoked_or_missing(served):
    credential = served.credential()
    for saved in (f'"{credential}"', f"\ufeff{credential}", f"Bearer {credential}"):
        with pytest.raises(BadInput, match="just as it was printed"):
            served.bridge(credential=saved)
