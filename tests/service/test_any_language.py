"""The OpenAPI document is true, and no careless client harms the gate or its ledger."""

import json
import random
import secrets
import subprocess
from copy import deepcopy

import httpx
import jsonschema
import pytest

from spanseal.evidence.events import new_id
from spanseal.gate.admit import Caller
from spanseal.protocol import messages, wire
from spanseal.service import openapi
from spanseal.service.app import create_app

from support.backends import program
from support.service import Process, Served

POLICY = """\
default: allow
facts: [{id: orders, tools: [refund], key: result.id, value: result.id}]
rules:
  - {id: asks, tools: [large], effect: ask}
  - {id: reads, when: "'x' in history || 'x' in facts.orders", effect: deny}
limits:
  - {id: calls, tools: [refund], per: run, max: 100000}
  - {id: tokens, per: run, measure: tokens, max: 100000000}
warrants: [{tools: [refund], audience: payments}]
"""
HOST = ("--role", "host", "--claims", "*", "--audiences", "*")
# PostgreSQL indexes a long text only if that packs well.
ODD_TEXTS = ["", "a\0b", "\ud800", "".join(random.Random(0).choices([*map(chr, range(0x20000, 0x2A000))], k=1024))]
ODD_TEXTS.append(random.Random(0).randbytes(50_000).hex())


def test_the_document_is_valid_and_has_every_route(served):
    document = httpx.get(f"{served.url}/openapi.json", trust_env=False).json()
    assert set(document["paths"]) == {route.path for route in create_app(served.embedded, None).routes}
    (path := served.world.folder / "openapi.json").write_text(json.dumps(document))
    subprocess.run([program("schemathesis/bin/openapi-spec-validator"), path], check=True, timeout=120)


def test_a_fuzzer_that_reads_the_document_finds_no_fault(world):
    fuzzer = program("schemathesis/bin/schemathesis")
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with Process(world, POLICY) as gate:
        credential = world.cli_json("clients", "add", "fuzzer", *HOST)["credential"]
        document = httpx.get(f"{gate.url}/openapi.json", trust_env=False).json()
        # Any request can carry records, and all take them alike. Making them for each would take most of the time.
        for path in {wire.path_of(kind) for kind in wire.REQUESTS.values()} - {"/v1/flush"}:
            body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
            del body["schema"]["properties"]["records"]
        (world.folder / "openapi.json").write_text(json.dumps(document))
        command = [fuzzer, "run", "openapi.json", "--url", gate.url, "--seed", "1", "--checks", checks]
        command += ["--header", f"Authorization: Bearer {credential}", "--phases", "fuzzing", "--mode", "positive"]
        command += ["--max-examples", "10", "--suppress-health-check", "all"]
        result = subprocess.run(command, cwd=world.folder, capture_output=True, text=True, timeout=240)
        assert result.returncode == 0, result.stdout
        assert httpx.get(f"{gate.url}/healthz", trust_env=False).json() == {"ok": True}
    assert world.decisions()
    world.assert_verifies()


class Samples:
    """A request of each kind that the gate accepts, under ids that it knows. A fuzzer cannot guess those."""

    def __init__(self, served):
        self.served, self.credential = served, served.credential("bot", *HOST)
        self.run = self.new_run()

    def send(self, name, **request):
        """As JavaScript would, which escapes half a surrogate pair."""
        headers = {"Authorization": f"Bearer {self.credential}"}
        url = self.served.url + wire.path_of(wire.REQUESTS[name])
        return self.http.post(url, content=json.dumps({"request": request}), headers=headers)

    def answer(self, name, **request):
        return self.send(name, **request).raise_for_status().json()["answer"]

    def new_run(self):
        self.answer("RunBegan", decision_id=(run := new_id("dec")))
        return run

    def allowed(self):
        self.answer("Authorize", id=(call := new_id("req")), tool={"name": "refund"}, arguments={}, run={"id": "r"})
        return call

    def asked(self):
        request = {"id": new_id("req"), "tool": {"name": "large"}, "arguments": {}, "run": {"id": "r"}}
        return self.answer("Authorize", **request)["decision_id"]

    def rejected(self):
        self.answer("Review", decision_id=(asked := self.asked()), reviewer="user:dana", approved=False)
        return asked

    def ungoverned(self):
        self.answer("RanUngoverned", decision_id=(call := new_id("dec")), seen_by="host", tool="t")
        return call

    def declared(self, **more):
        parts = {"agent": {"id": "a"}, "authority": {"a": "b"}, "model": {"name": "m"}, "context": {"a": "b"}}
        return parts | {"decision_type": "refund", "action": {"tool": "refund"}, "arguments": {}} | more

    def hosted(self):
        return self.answer("StartDecision", **self.declared())["decision_id"]

    def by_kind(self):
        """Each makes a request anew."""
        who, tool = {"subject": "s", "agent": "a"}, {"name": "refund", "description": "d", "server": "s", "schema": {}}
        place = {"id": "r", "decision_id": self.run, "conversations": ["c"], "started": ["t"], "suspected": ["t"]}
        verdict, asked = {"decision": "auto_allowed", "policy_id": "p", "version": "1", "rule_id": "r"}, self.asked()

        def call(**more):
            return {"id": new_id("req"), "tool": tool, "arguments": {"a": "b"}, "run": place} | who | more

        def began():
            links = {"parent_decision_id": self.run, "called_by": asked}
            return {"decision_id": new_id("dec"), "model": "m"} | links | who

        def replied(**more):
            return {"event_id": new_id("evt"), "model": "m"} | more

        # fmt: off
        return [
            ("Authorize", lambda: call(claims={"a": "b"}, call_id="c", model="m", proposed_by=new_id("evt"))),
            ("Authorize", lambda: call(always_ask=True, occurrence_id=secrets.token_hex(4), folder="/",
                                       wait_seconds=5)),
            ("Authorize", lambda: {"id": new_id("req"), "tool": {"name": "t"}, "flaw": "f", "resumed": True,
                                   "decision_id": asked, "paths": [{"path": "a", "root": "/", "base": "/"}]}),
            ("Authorize", lambda: {"id": new_id("req"), "tool": {"name": "t"}, "under": self.hosted()}),
            ("Finish", lambda: {"call": self.allowed(), "status": "failed", "error_type": "E"}),
            ("Finish", lambda: {"call": self.allowed(), "status": "executed", "readings": [[{"id": "a"}]]}),
            ("Screen", lambda: {"result": "r",
                                "finish": {"type": "Finish", "call": self.allowed(), "status": "executed"}}),
            ("CheckHalts", lambda: {"decision_id": asked}),
            ("UserSaid", lambda: {"run": {"id": "r", "decision_id": self.run}, "subject": "s", "text": "t"}),
            ("NeverStarted", lambda: {"call": self.allowed(), "because": "not_run"}),
            ("GiveUp", lambda: {"call": self.allowed(), "because": "failed"}),
            ("Note", lambda: {"decision_id": asked, "tool": "t", "refusal": {"code": "expired", "reason": "r"}}),
            ("Offered", lambda: {"tools": [tool]}),
            ("RanUngoverned", lambda: {"decision_id": new_id("dec"), "seen_by": "host", "tool": "t", "run": place}),
            ("UngovernedEnded", lambda: {"decision_id": self.ungoverned(), "tool": "t", "status": "failed",
                                         "error_type": "E"}),
            ("RunBegan", began),
            ("BeginRun", lambda: {"run": began() | {"type": "RunBegan"}}),
            ("CheckModelCall", lambda: {"run": place, "subject": "s", "model": "m"}),
            ("ModelReplied", lambda: replied(run=place, requested_model="m", input_tokens=1, **who)),
            ("ReplyBrokeOff", lambda: replied(decision_id=self.run, error_type="E")),
            ("TimePassed", lambda: {"run": {"id": "r"}, "subject": "s", "seconds": 1}),
            ("RunEnded", lambda: {"decision_id": self.new_run(), "error_type": "E", "resumed": [asked]}),
            ("FindAsked", lambda: {"run": {"conversations": ["c"]}, "occurrence_id": "o", "decision_id": "d"}),
            ("CheckResuming", lambda: {"occurrence_id": "o", "decision_id": "d"} | who),
            ("ShowRejection", lambda: {"decision_id": self.rejected(), "trace": {}}),
            ("GetApproval", lambda: {"decision_id": asked, "with_arguments": True}),
            ("ListApprovals", lambda: {"reviewer": "user:dana"}),
            ("Review", lambda: {"decision_id": self.asked(), "reviewer": "dana", "approved": False, "reason": "r"}),
            ("Revoke", lambda: {"decision_id": self.asked(), "reviewer": "dana", "reason": "r"}),
            ("StartDecision", lambda: self.declared(subject="s", idempotency_key=new_id("key"), policy=verdict,
                                                    max_tool_calls=2)),
            ("RecordPolicy", lambda: {"decision_id": self.hosted(), "policy": verdict}),
            ("EnterDecision", lambda: {"decision_id": self.hosted()}),
            ("RecordOutcome", lambda: {"decision_id": self.ended(), "outcome": {"status": "s"}, "observer": "o"}),
            ("GetDecision", lambda: {"decision_id": self.run}),
            ("ExportEvidence", lambda: {"decision_id": self.rejected()}),
            ("CheckHealth", dict),
            ("Flush", dict),
        ]
        # fmt: on

    def ended(self):
        self.answer("UngovernedEnded", decision_id=(call := self.ungoverned()), tool="t", status="executed")
        return call


def oddities(value, place=()):
    """Each place in a request, with what a careless client might put there."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from oddities(item, (*place, key))
    odd = [*ODD_TEXTS, value + "\n"] if isinstance(value, str) else [2**70, 1e308] if type(value) is int else [["x"]]
    yield from ((place, each) for each in odd if place)


def changed(request, place, odd):
    holder = request = deepcopy(request)
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = odd
    return request


@pytest.fixture
def samples(any_world):
    with httpx.Client(trust_env=False, timeout=60) as Samples.http:
        yield Samples(Served(any_world, POLICY))


def test_each_kind_of_request_and_its_answer_are_as_the_document_says(samples):
    document = openapi.document()
    for name, make in samples.by_kind():
        operation, request = document["paths"][wire.path_of(wire.REQUESTS[name])]["post"], make()
        response = samples.send(name, **request)
        assert response.status_code == 200, (name, response.text)
        for part, body in (
            (operation["requestBody"], {"request": request}),
            (operation["responses"]["200"], response.json()),
        ):
            schema = part["content"]["application/json"]["schema"] | {"components": document["components"]}
            jsonschema.Draft202012Validator(schema).validate(body)
    assert {name for name, _ in samples.by_kind()} == wire.REQUESTS.keys() - {"Identify"}  # That needs an issuer.


@pytest.mark.parametrize("any_world", ["postgres"], indirect=True)  # SQLite holds all that it does.
def test_an_odd_value_in_any_field_is_taken_or_refused_and_harms_nothing(any_world, samples):
    failures = []
    for name, make in samples.by_kind():
        for place, odd in oddities(request := make()):
            response = samples.send(name, **changed(request, place, odd))
            if response.status_code >= 500:
                failures.append((name, place, ascii(odd)[:12], response.text[:120]))
            request = make() if response.is_success else request
    assert failures == []
    assert any_world.cli("log").exit_code == 0
    any_world.assert_verifies()


@pytest.mark.parametrize(
    "wrong",
    [
        {"tool": {"name": "x" * 1025}},
        {"trace": {"trace_id": "0" * 32 + "\n"}},
        {"run": {"decision_id": "dec_\0"}},
        {"proposed_by": "evt_1\n"},
        {"claims": {"role": "a\0b"}},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_refusal_names_the_field_and_nothing_is_recorded(served, wrong):
    response = served.post(served.credential("bot", *HOST), "authorize", **{"id": "1", "tool": {"name": "t"}} | wrong)
    assert (response.status_code, served.world.decisions()) == (400, [])
    assert next(iter(wrong)) in response.json()["message"]


@pytest.mark.parametrize("parent", ODD_TEXTS[1::2], ids=["NUL", "long"])
async def test_a_record_that_postgresql_cannot_hold_stops_no_other(make_world, postgres_server, parent):
    world = make_world(postgres_server.new_database())
    gate = world.bridge()._embedded.gate_for(Caller())
    for each in (None, parent, None):
        gate.tell(messages.RunBegan(decision_id=new_id("dec"), parent_decision_id=each))
    await gate.ask(messages.Flush())
    assert len(world.decisions("run")) == 2
    world.assert_verifies()
