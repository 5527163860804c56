"""A stand-in for LoopGrid Core 0.8.1 on loopback. test_conformance.py holds it to recorded exchanges.

With LOOPGRID_TEST_URL set (and LOOPGRID_TEST_KEY, of the scope admin), the `core` fixture is that server instead.
"""

import base64
import hashlib
import json
import os
import re
import secrets
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal
from urllib.parse import parse_qs, urlsplit

import pytest
from loopgrid import LoopGrid
from loopgrid_verify.verifier import verify_bundle
from pydantic import BaseModel, Field, ValidationError

from spanseal.evidence.bundles import attested, zipped
from spanseal.evidence.events import parse_body
from spanseal.evidence.signing import Ed25519Signer
from spanseal.evidence.summary import coverage, summary

API_KEY = "lg_live_5f1d0c9a7be24c33"
REAL_URL = os.environ.get("LOOPGRID_TEST_URL")

WORDS = "email|phone|name|address|message|prompt|response|customer|account|token|secret|password|ssn|dob|content|body"
REVIEWS = ("human_approved", "human_rejected", "human_adjudicated")
EXECUTIONS = ("tool_executed", "tool_result", "mcp_tool_result")
OTHERS = ("model_completed", "policy_evaluated", "tool_requested", "mcp_tool_requested", "outcome_observed")
RARE = ("incident_flagged", "replay_executed", "checkpoint_created", "telemetry_ingested", "payload_erased")
SIGNED = ("event_id", "decision_id", "workspace_id", "event_type", "occurred_at", "actor", "privacy_mode")
REFUND_RULE = {"type": "amount_threshold", "field": "amount", "auto_approve_max": 500, "hard_limit": 1500}


def canonical(value):
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode()


def digest(value):
    return hashlib.sha256(canonical(value)).hexdigest()


def redact(value, extra=()):
    if isinstance(value, list):
        return [redact(item, extra) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: {"redacted": True, "sha256": digest(item), "type": type(item).__name__}
        if re.search(WORDS, key.lower()) or key.lower() in extra
        else redact(item, extra)
        for key, item in value.items()
    }


class Write(BaseModel):
    privacy_mode: Literal["full", "redacted", "proof_only"] | None = None
    idempotency_key: str | None = Field(None, max_length=160)


class Create(Write):
    decision_type: str = Field(min_length=1, max_length=120)
    service_name: str = Field("ai-agent", max_length=120)
    workspace_id: str = Field("default", max_length=64)
    agent: dict = {}
    authority: dict = {}
    model: dict = {}
    context: dict = {}
    input: dict = {}
    proposed_action: dict = {}
    metadata: dict = {}


class Append(Write):
    event_type: Literal[*REVIEWS, *EXECUTIONS, *OTHERS, *RARE]
    actor_type: Literal["agent", "human", "system", "tool", "policy", "integration"] = "system"
    actor_id: str = "loopgrid"
    payload: dict = {}


class Answer(Exception):
    def __init__(self, status, detail, headers=(), **more):
        self.status, self.body, self.headers = status, {"detail": detail, **more}, dict(headers)


class HangUp(Exception):
    pass


@dataclass
class Fault:
    """`how` is a status, "down" (no answer, no write), "lost" (a write, no answer) or "slow" (until `end`)."""

    how: int | str
    on: object = None  # A route, an event type, or a function of the request's body. None is everything.
    times: float = float("inf")
    retry_after: int = 1
    hits: int = 0
    ended: threading.Event = field(default_factory=threading.Event)

    def end(self):
        self.ended.set()

    def strikes(self, kind, body):
        meant = self.on(body) if callable(self.on) else self.on in (None, kind)
        if meant and self.hits < self.times and not self.ended.is_set():
            self.hits += 1
            return True
        return False


class Core:
    """What tests ask of either Core, through the SDK."""

    def __init__(self, url, key):
        self.url, self.key = url, key
        self.sdk = LoopGrid(url, key)

    @property
    def options(self):
        return {"base_url": self.url, "api_key": self.key}

    def client(self, timeout):
        return LoopGrid(self.url, self.key, timeout=timeout)

    @property
    def environment(self):
        return {"LOOPGRID_API_KEY": self.key or ""}

    def events(self, decision_id):
        return self.sdk.get_decision(decision_id)["events"]

    def types(self, decision_id):
        return [event["event_type"] for event in self.events(decision_id)]


class StandIn(Core):
    def __init__(self):
        self.signer = Ed25519Signer()
        self.provider = "sqlite"
        self.write_seconds = 0  # Between reading the chain's head and extending it.
        self.keys = {API_KEY: {"admin"}}
        self.needs_key = False
        self.redaction_fields = ()
        self.ledger, self.requests, self.faults = [], [], []
        self.connections = self.writing = self.most_writing = 0
        self._by_key, self._by_decision = {}, defaultdict(list)
        self._guard = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.core = self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        super().__init__(f"http://127.0.0.1:{self._server.server_port}", API_KEY)

    def close(self):
        for fault in self.faults:
            fault.end()
        self._server.shutdown()
        self._server.server_close()

    def fail(self, how, on=None, **options):
        self.faults.append(Fault(how, on, **options))
        return self.faults[-1]

    def events(self, decision_id):
        return list(self._by_decision[decision_id])

    def count(self, kind):
        return sum(seen == kind for seen, _ in self.requests)

    def is_intact(self, workspace_id="default"):
        previous = "0" * 64
        for event in (event for event in self.ledger if event["workspace_id"] == workspace_id):
            if event["proof"]["previous_chain_hash"] != previous or not isinstance(event["actor"]["id"], str):
                return False
            previous = event["proof"]["chain_hash"]
        return True

    def serve(self, method, url, headers, text):
        if len(text) > 2_000_000:
            raise Answer(413, "Request body too large", max_bytes=2_000_000)
        try:
            body = json.loads(text) if text else {}
        except ValueError:
            raise Answer(422, [{"type": "json_invalid", "loc": ["body"], "msg": "", "input": {}}]) from None
        name, scope, arguments = route_of(method, url) or (None, None, ())
        if name is None:
            raise Answer(404, "Not Found")
        if name == "integrity":
            arguments = parse_qs(urlsplit(url).query)["workspace_id"]
        kind = body.get("event_type", "decision_created") if name in ("create", "append") else name
        with self._guard:
            self.requests.append((kind, text))
            fault = next((fault for fault in self.faults if fault.strikes(kind, body)), None)
        how = fault and fault.how
        if how == "down":
            raise HangUp
        if how == 429:
            wait = fault.retry_after
            raise Answer(429, "Rate limit exceeded", {"Retry-After": str(wait)}, retry_after_seconds=wait)
        if how == 500:
            raise RuntimeError
        if isinstance(how, int):
            raise Answer(how, {"code": "injected", "message": str(dict(headers))})  # As a careless proxy might.
        if "/decisions/" in url and not self._by_decision.get(arguments[0]):
            raise Answer(404, "Decision not found")
        self._authorize(headers, scope, body.get("workspace_id", "default"))
        writes = name in ("create", "append", "review")
        with self._guard:
            self.writing += writes
            self.most_writing = max(self.most_writing, self.writing)
        try:
            if how == "slow":
                fault.ended.wait(60)
            result = getattr(self, f"_{name}")(body, *arguments)
        except ValidationError as error:
            found = error.errors(include_url=False)
            raise Answer(422, [each | {"loc": ["body", *each["loc"]]} for each in found]) from None
        finally:
            with self._guard:
                self.writing -= writes
        if how == "lost":
            raise HangUp
        return result

    def _authorize(self, headers, scope, workspace_id):
        key = headers.get("X-LoopGrid-Key")
        if scope is None or (key is None and not self.needs_key):
            return
        if not self.keys.get(key, set()) & {scope, "admin"}:
            raise Answer(401, f"No credential with the scope {scope}")
        if workspace_id != "default" and self.needs_key:
            raise Answer(403, "The key is another workspace's")

    def _info(self, _):
        return {"database": {"provider": self.provider}, "signer": {"key_id": self.signer.public_key.key_id}}

    def _create(self, body):
        request = Create(**body)
        earlier = self._by_key.get((request.workspace_id, request.idempotency_key))
        payload = request.model_dump(exclude={"workspace_id", *Write.model_fields})
        event = earlier or self._write(
            {"decision_id": f"dec_{secrets.token_hex(12)}", "workspace_id": request.workspace_id},
            "decision_created",
            {"type": "agent", "id": request.agent.get("id", "unknown-agent")},
            payload | {"spec_version": "loopgrid/3.0-draft"},
            request.privacy_mode or "full",
            request.idempotency_key,
        )
        return {"decision_id": event["decision_id"], "event": event, "idempotent_replay": True if earlier else None}

    def _append(self, body, decision_id):
        request, first = Append(**body), self.events(decision_id)[0]
        if earlier := self._by_key.get((first["workspace_id"], request.idempotency_key)):
            if earlier["decision_id"] != decision_id:
                raise Answer(409, {"code": "idempotency_conflict", "message": "Another decision's key"})
            return earlier
        if code := _objection(self.events(decision_id), request.event_type):
            raise Answer(409, {"code": code, "message": "The lifecycle forbids it"})
        actor, mode = {"type": request.actor_type, "id": request.actor_id}, request.privacy_mode
        key = request.idempotency_key
        return self._write(first, request.event_type, actor, request.payload, mode or first["privacy_mode"], key)

    def _review(self, body, decision_id):
        approved, reviewer = body["action"] == "approve", body["reviewer"]
        event_type, events = REVIEWS[not approved], self.events(decision_id)
        if _objection(events, event_type):
            raise Answer(409, "No review is due")
        payload = {"approved": approved, "reviewer": reviewer, "reason": body.get("reason", "")}
        actor = {"type": "human", "id": reviewer}
        event = self._write(events[0], event_type, actor, payload, events[0]["privacy_mode"], None)
        return {"decision_id": decision_id, "review": event, "state": body["action"]}

    def _write(self, decision, event_type, actor, payload, mode, key):
        workspace_id, commitment = decision["workspace_id"], digest(payload)
        vaulted = {"disclosure": "encrypted", "payload_ref": f"pld_{secrets.token_hex(12)}"}
        signed = {"full": vaulted, "proof_only": {"proof_only": True}}.get(mode)
        signed = signed | {"payload_sha256": commitment} if signed else redact(payload, self.redaction_fields)
        values = (f"evt_{secrets.token_hex(12)}", decision["decision_id"], workspace_id, event_type)
        event = dict(zip(SIGNED, (*values, datetime.now(UTC).isoformat(), actor, mode), strict=True))
        event |= {"payload_commitment": commitment, "payload": signed}

        def head():
            chain = (each["proof"]["chain_hash"] for each in self.ledger[::-1] if each["workspace_id"] == workspace_id)
            return next(chain, "0" * 64)

        previous = head()
        time.sleep(self.write_seconds)
        with self._guard:
            if self.provider != "sqlite":  # It takes a row lock. On SQLite, two writers extend the same head.
                previous = head()
            chain_hash = hashlib.sha256(bytes.fromhex(previous + digest(event))).digest()
            event["proof"] = {
                "content_hash": digest(event),
                "previous_chain_hash": previous,
                "chain_hash": chain_hash.hex(),
                "signature": base64.b64encode(self.signer.sign(chain_hash)).decode(),
                "key_id": self.signer.public_key.key_id,
                "signature_algorithm": "Ed25519",
            }
            event["seq"] = len(self.ledger) + 1
            if mode == "full":
                event |= {"payload": payload, "signed_payload": signed, "payload_available": True, "payload_status": {}}
            self.ledger.append(event)
            self._by_decision[event["decision_id"]].append(event)
            if key:
                self._by_key[workspace_id, key] = event
        return event

    def _get(self, _, decision_id):
        events = self.events(decision_id)
        bodies, valid = [parse_body(0, canonical(event)) for event in events], self.is_intact(events[0]["workspace_id"])
        shown = {"summary": summary(bodies), "coverage": coverage(bodies, valid)}
        return shown | {"events": events, "verification": {"valid": valid}}

    def _integrity(self, _, workspace_id):
        return {"valid": self.is_intact(workspace_id)}

    def _listing(self, _, decision_id):
        names = ("event_id", "event_type", "privacy_mode")
        listed = [{name: event[name] for name in names} | {"payload": None} for event in self.events(decision_id)]
        return {"decision_id": decision_id, "events": listed}

    def _bundle(self, _, decision_id):
        events = self.events(decision_id)
        workspace_id, key = events[0]["workspace_id"], self.signer.public_key
        between = self.ledger[events[0]["seq"] : events[-1]["seq"]]
        others = [each for each in between if each["workspace_id"] == workspace_id and each not in events]
        verdict = next((event["payload"] for event in events if event["event_type"] == "policy_evaluated"), None)
        names = (*SIGNED, "payload_commitment", "proof", "seq")
        lines = {
            "events.jsonl": [
                {name: each[name] for name in names} | {"payload": each.get("signed_payload", each["payload"])}
                for each in events
            ],
            "chain-witness.jsonl": [{"seq": each["seq"], "opaque": True, "proof": each["proof"]} for each in others],
            "disclosures.jsonl": [
                {name: each[name] for name in ("event_id", "payload_commitment", "payload")}
                for each in events
                if each["privacy_mode"] == "full"
            ],
        }
        manifest = {
            "bundle_schema": "loopgrid/evidence-bundle/2",
            "decision_id": decision_id,
            "workspace_id": workspace_id,
            "signer": {"key_id": key.key_id, "algorithm": key.algorithm},
            "bundle_integrity": {"mode": "signed_file_attestation"},
        }
        files = {name: b"".join(canonical(line) + b"\n" for line in found) for name, found in lines.items()}
        files |= {"manifest.json": canonical(manifest), "public-key.pem": key.pem}
        files |= {"policy/policy.json": canonical(verdict)} if verdict else {}
        return zipped(attested(files, decision_id, workspace_id, self.signer))

    def _evaluate(self, body, workspace_id):
        if (workspace_id, body["policy_id"]) != ("default", "refund-policy"):
            raise Answer(404, "Active policy not found")
        policy = {"policy_id": "refund-policy", "version": "17.3", "rule": REFUND_RULE | {"currency": "USD"}}
        given = {name: body.get(name, {}) for name in ("proposed_action", "authority", "context")}
        answer = policy | {"policy_digest": digest(policy | {"workspace_id": workspace_id})}
        answer["input_commitment"] = digest(given)
        amount, limit = given["proposed_action"].get("amount"), min(given["authority"].get("limit_usd", 1500), 1500)
        if not isinstance(amount, int | float):
            return answer | {"decision": "manual_review_required", "reason": "amount_missing_or_invalid"}
        decision, reason = (
            ("blocked", "action_exceeds_authorized_limit")
            if amount > limit
            else ("human_approval_required", "action_exceeds_auto_approval_threshold")
            if amount > 500
            else ("auto_allowed", "action_within_auto_approval_threshold")
        )
        figures = {"amount": amount, "human_approval_threshold": 500.0, "hard_limit": float(limit)}
        return answer | figures | {"decision": decision, "reason": reason}


def _objection(events, event_type):
    """Core's lifecycle, written apart from spanseal's own table so that each checks the other."""
    policy = next((event["payload"] for event in events if event["event_type"] == "policy_evaluated"), None)
    verdict, types = (policy or {}).get("decision"), [event["event_type"] for event in events]
    review = next((name for name in reversed(types) if name in REVIEWS), None)
    blocked, asks = verdict in ("blocked", "block"), verdict == "human_approval_required"
    rules = {}
    if event_type == "policy_evaluated":
        rules = {"policy_already_evaluated": policy is not None}
    elif event_type in REVIEWS[:2]:
        rules = {"review_without_policy": policy is None, "review_not_required": not asks}
        rules["review_already_recorded"] = review in REVIEWS[:2]
    elif "tool_" in event_type:
        rules = {"action_blocked": blocked, "approval_required": asks and review != "human_approved"}
    elif event_type == "outcome_observed":
        excused = policy is None or blocked or review == "human_rejected" or set(types) & set(EXECUTIONS)
        rules = {"approval_required": asks and review is None, "execution_missing": not excused}
    return next((code for code, broken in rules.items() if broken), None)


ROUTES = (
    ("GET system/info", "info", None),
    ("GET integrity/verify", "integrity", "read"),
    ("POST decisions", "create", "ingest"),
    ("POST decisions/([^/]+)/events", "append", "ingest"),
    ("POST decisions/([^/]+)/review", "review", "review"),
    ("GET decisions/([^/]+)", "get", "read"),
    ("GET decisions/([^/]+)/payload-status", "listing", "read"),
    ("GET decisions/([^/]+)/evidence", "bundle", "read"),
    ("POST workspaces/([^/]+)/policies/evaluate", "evaluate", "ingest"),
)


def route_of(method, url):
    asked = f"{method} {urlsplit(url).path.removeprefix('/api/v1/')}"
    matches = ((name, scope, re.fullmatch(pattern, asked)) for pattern, name, scope in ROUTES)
    return next(((name, scope, match.groups()) for name, scope, match in matches if match), None)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """A client that has given up is no news."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.core.connections += 1
        self.spoilt = False

    def do_GET(self):
        text, status, headers = self.rfile.read(int(self.headers.get("Content-Length", 0))), 200, {}
        try:
            if self.spoilt:
                raise HangUp
            body = self.server.core.serve(self.command, self.path, self.headers, text)
        except Answer as answer:
            status, body, headers = answer.status, answer.body, answer.headers
        except HangUp:
            self.close_connection = True
            return
        except Exception:  # Core fails the next request on the connection too.
            status, body, self.spoilt = 500, "Internal Server Error", True
        kind = {bytes: "application/zip", str: "text/plain; charset=utf-8"}.get(type(body), "application/json")
        data = body if isinstance(body, bytes) else (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Content-Length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def stand_in():
    server = StandIn()
    yield server
    server.close()


@pytest.fixture
def core(request):
    return Core(REAL_URL, os.environ.get("LOOPGRID_TEST_KEY")) if REAL_URL else request.getfixturevalue("stand_in")


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came to hold"
        time.sleep(0.02)


def written_through(world):
    """Halts and changes of policy stay in the ledger."""
    return [*world.decisions("run"), *world.decisions("tool")]


def assert_core_agrees(world, core):
    """Once the backlog is delivered, Core has each event of each decision once and in order."""
    eventually(lambda: not world.sql("SELECT 1 FROM outbox"))
    core_ids, entries = dict(world.sql("SELECT decision_id, core_id FROM core_ids")), written_through(world)
    assert entries
    for entry in entries:
        assert core.types(core_ids.get(entry.decision_id, entry.decision_id)) == world.types(entry)
    if isinstance(core, StandIn):
        assert len(core.ledger) == sum(len(world.events(entry)) for entry in entries)
        assert core.is_intact()


def assert_core_bundle_verifies(world, core, decision_id):
    path = world.folder / f"core-{decision_id}.zip"
    path.write_bytes(core.sdk.export_evidence(decision_id))
    result = verify_bundle(str(path))
    assert (result["valid"], result["bundle_integrity"]["status"]) == (True, "attested"), result["failures"]


@pytest.fixture(params=["embedded", "core"])
def either(request):
    """None for the embedded ledger alone, and then `core`."""
    return request.getfixturevalue("core") if request.param == "core" else None


def declare(bridge, verdict="auto_allowed", arguments=None, **changes):
    """What `start_decision` returns for a refund of 25 on order 7."""
    declaration = {
        "decision_type": "refund",
        "agent": {"id": "support"},
        "authority": {"scope": ["refund"]},
        "model": {"name": "scripted"},
        "context": {"ticket": "T-1"},
        "proposed_action": {"tool": "refund", "arguments": arguments or {"order": 7, "amount": 25}},
        "policy": verdict and {"policy_id": "host", "version": "1", "decision": verdict},
    }
    return bridge.start_decision(**declaration | changes)
