"""Holds the stand-in, and spanseal's own lifecycle and coverage, to exchanges recorded from LoopGrid Core 0.8.1."""

import io
import json
import re
import secrets
import zipfile

import httpx
import pytest
from loopgrid import LoopGrid

from spanseal.evidence.canonical import canonical
from spanseal.evidence.events import parse_body
from spanseal.evidence.lifecycle import Impossible, follow_loopgrid
from spanseal.evidence.summary import coverage, summary
from spanseal.loopgrid.api import Api, Deadline

from support.core import ROUTES, core, stand_in
from support.recordings import exchanges, route
from support.world import shared

__all__ = ["core", "stand_in"]  # Fixtures.

SCENARIOS = (
    *("approval_via_event", "approval_via_review", "auto_allowed_full", "auto_allowed_redacted", "blocked"),
    *("body_too_large", "idempotency", "lifecycle_edges", "outcome_before_execution", "policy_digest_trap"),
    *("policy_evaluate", "proof_only_lifecycle", "ready_and_system_info", "redacted_keys", "rejected"),
    *("second_policy_refused", "tool_failure", "unknown_decision", "validation_errors"),
)
# These differ from one server, or one moment, to the next. Only their types are compared.
VOLATILE = {
    *("event_id", "occurred_at", "created_at", "seq", "payload_ref", "payload_status", "message", "msg"),
    *("content_hash", "previous_chain_hash", "chain_hash", "signature", "key_id", "provider"),
}


def steady(value):
    if isinstance(value, list):
        return [steady(item) for item in value]
    if isinstance(value, dict):
        return {k: type(v) if k in VOLATILE and "redacted" not in str(v) else steady(v) for k, v in value.items()}
    return value


def comparable(name, status, body):
    """An error's wording is left out. So is what spanseal never reads of the server's report on itself."""
    if status == 422:
        return [(problem["type"], problem["loc"][0]) for problem in body["detail"]]
    if status != 200:
        final = body["detail"] == "Decision not found"
        return {**steady(body), "detail": final if isinstance(body["detail"], str) else steady(body["detail"])}
    if name == "get":
        body = body | {"verification": body["verification"]["valid"]}
    if name == "integrity":
        body = body["valid"]
    if name == "info":
        body = {"provider": body["database"]["provider"], "key_id": body["signer"]["key_id"]}
    return steady(body)


class Replay:
    def __init__(self, core):
        self.http = httpx.Client(base_url=core.url)
        self.ids = {}
        self.run = secrets.token_hex(4)  # Core's idempotency keys never expire.

    def translated(self, text):
        return re.sub(r"dec_[0-9a-f]{24}", lambda match: self.ids.get(match[0], match[0]), text)

    def check(self, exchange, key):
        request, recorded = exchange["request"], exchange["response"]
        body = request["json"]
        if body and (used := body.get("idempotency_key")):
            body = body | {"idempotency_key": (self.run + used)[: max(len(used), 100)]}  # Long ones keep their length.
        text = json.dumps(body) if body is not None else request.get("text", "")
        if recorded["status"] == 413:
            text = json.dumps({"decision_type": "x" * 2_000_000})
        headers = {"Content-Type": "application/json", "Connection": "close"} | ({"X-LoopGrid-Key": key} if key else {})
        got = self.http.request(request["method"], self.translated(request["path"]), content=text, headers=headers)

        assert got.status_code == recorded["status"], request
        assert {name: got.headers.get(name) for name in recorded["headers"]} == recorded["headers"]
        if recorded["json"] is not None:
            if route(exchange) == "create" and got.is_success:
                self.ids.setdefault(recorded["json"]["decision_id"], got.json()["decision_id"])
            expected = json.loads(self.translated(json.dumps(recorded["json"])))
            name, status = route(exchange), got.status_code
            assert comparable(name, status, got.json()) == comparable(name, status, expected), request


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_core_answers_as_recorded(core, scenario):
    replay, checked = Replay(core), 0
    for exchange in exchanges(scenario):
        if exchange["request"]["method"] == "POST" and route(exchange) is None:
            break  # What follows rests on an administrator's change.
        if route(exchange):
            replay.check(exchange, core.key)
            checked += 1
    assert checked


def test_keys_and_scopes_are_checked_as_recorded(stand_in):
    stand_in.needs_key = True
    stand_in.keys = {f"key-{scope}": {scope} for scope in ("read", "ingest", "admin")}
    replay = Replay(stand_in)
    for exchange in filter(route, exchanges("auth")):
        scope = exchange["note"].partition("key scope: ")[2]
        replay.check(exchange, f"key-{scope}" if scope else "wrong" if exchange["note"] == "unknown key" else None)
    assert stand_in.ledger


def test_the_rate_limit_is_answered_as_recorded(stand_in):
    for exchange in filter(route, exchanges("rate_limit")):
        fault = stand_in.fail(429, times=1, retry_after=exchange["response"]["json"]["retry_after_seconds"])
        Replay(stand_in).check(exchange, stand_in.key)
    assert fault.hits == 1


def test_cores_verdict_on_its_chain_is_given_as_recorded(core):
    asked = [each for each in exchanges("checkpoint_and_integrity") if route(each) == "integrity"]
    for exchange in asked:
        Replay(core).check(exchange, core.key)
    assert asked


def test_only_the_listing_has_no_recording():
    scenarios = (*SCENARIOS, "checkpoint_and_integrity")
    recorded = {route(exchange) for scenario in scenarios for exchange in exchanges(scenario)}
    assert {name for _, name, _ in ROUTES} - recorded == {"listing"}


def test_a_bundle_has_the_recorded_files_in_the_recorded_shapes(core):
    replay = Replay(core)
    for exchange in filter(route, exchanges("auto_allowed_redacted")):
        replay.check(exchange, core.key)
    (decision_id,) = replay.ids.values()
    recorded = zipfile.ZipFile(shared("loopgrid-core/bundles/allowed.zip"))
    got = zipfile.ZipFile(io.BytesIO(core.sdk.export_evidence(decision_id)))

    for name in ("events.jsonl", "policy/policy.json"):
        ours, theirs = (
            replay.translated(bundle.read(name).decode()).strip().replace("}\n{", "},{") for bundle in (got, recorded)
        )
        assert steady(json.loads(f"[{ours}]")) == steady(json.loads(f"[{theirs}]"))


@pytest.mark.parametrize("scenario", ["approval_via_event", "auto_allowed_full", "blocked", "rejected", "tool_failure"])
def test_our_summary_and_coverage_are_the_recorded_ones(scenario):
    (recorded,) = [each["response"]["json"] for each in exchanges(scenario) if route(each) == "get"]
    bodies = [parse_body(0, canonical(event)) for event in recorded["events"]]

    assert (summary(bodies), coverage(bodies, verified=True)) == (recorded["summary"], recorded["coverage"])


def test_our_lifecycle_takes_and_refuses_what_core_did():
    codes = set()
    # Without proof_only, which hides the verdict from Core, and which spanseal therefore never sends.
    for scenario in set(SCENARIOS) - {"proof_only_lifecycle", "idempotency"}:
        histories = {}
        for exchange in exchanges(scenario):
            request, response = exchange["request"], exchange["response"]
            if route(exchange) not in ("append", "review") or response["status"] not in (200, 409):
                continue
            history = histories.setdefault(request["path"].split("/")[4], [])
            if response["status"] == 200:
                event = response["json"].get("review", response["json"])
                history.append((event["event_type"], event["payload"]))
                follow_loopgrid(history)
            elif route(exchange) == "append":
                with pytest.raises(Impossible) as refusal:
                    follow_loopgrid([*history, (request["json"]["event_type"], request["json"]["payload"])])
                assert refusal.value.code == response["json"]["detail"]["code"]
                codes.add(refusal.value.code)
    assert len(codes) == 7


def test_the_sdk_still_sends_everything_through_the_method_that_we_replace(stand_in):
    """Fails if `_request` or `_headers` moves: each call would then open a connection, or lose its key."""
    stand_in.needs_key = True
    api = Api(LoopGrid(stand_in.url, stand_in.key))
    for _ in range(3):
        api.ask(lambda sdk: sdk.record_decision(decision_type="probe"), dict, Deadline.after(5))
    api.close()

    assert (len(stand_in.ledger), stand_in.connections) == (3, 1)
