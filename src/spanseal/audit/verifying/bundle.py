"""Verifies a bundle, ours or LoopGrid Core's, from its files alone. No I/O."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from spanseal.audit.verifying.timeline import doubt, story
from spanseal.audit.verifying.trust import Trust, Verified
from spanseal.errors import BadInput, Invalid
from spanseal.evidence import bundles
from spanseal.evidence.canonical import Json, canonical, without_repeats
from spanseal.evidence.chains import check_chain
from spanseal.evidence.checkpoints import Head, open_checkpoint
from spanseal.evidence.events import POLICY_EVALUATED, Body, Event, link, parse_body
from spanseal.evidence.lifecycle import HIDDEN, follow_loopgrid, require_opening
from spanseal.evidence.merkle import includes
from spanseal.evidence.payloads import is_ours
from spanseal.evidence.signing import PublicKey
from spanseal.evidence.states import state_of

T = TypeVar("T")
Files = Mapping[str, bytes]

_ATTESTED = ("attestation_schema", "bundle_schema", "decision_id", "workspace_id", "hash_algorithm", "files", "signer")


class _Signer(Struct):
    key_id: str
    algorithm: str


class _Attestation(Struct):
    attestation_schema: str
    bundle_schema: str
    decision_id: str
    workspace_id: str
    hash_algorithm: str
    files: dict[str, str]
    signer: _Signer
    attestation_digest: str
    signature: bytes


class _CoreCheckpoint(Struct):
    chain_hash: str
    signature: bytes


class _Manifest(Struct):
    decision_id: str
    workspace_id: str
    event_count: int | None = None
    checkpoint: _CoreCheckpoint | None = None


class _Proof(Struct):
    content_hash: str
    previous_chain_hash: str
    chain_hash: str
    signature: bytes
    key_id: str


class _Node(Struct):
    """An event, or a witness that stands for another decision's."""

    seq: int
    proof: _Proof


class _Disclosure(Struct):
    event_id: str
    payload: Json


class CheckedBundle(NamedTuple):
    verified: Verified
    events: Sequence[Event]
    head: Head | None  # None for Core's bundles, which have no Merkle log.


def verify_bundle(files: Files, trust: Trust) -> CheckedBundle:
    """Raises `Invalid` at the first step that fails.

    1. The key is trusted, and it attests to exactly these files.
    2. There are events, of the attested decision, beginning with its first.
    3. Ours: they are signed, chained and possible, and each is in the checkpointed log.
       Core's: they are signed, linked through the witnesses and possible, and match their disclosures.
    """
    try:
        key = trust.require(PublicKey(_file(files, bundles.PUBLIC_KEY)))
    except BadInput as error:
        raise Invalid(f"{bundles.PUBLIC_KEY}: {error}") from None
    attestation = _check_attestation(files, key)
    manifest = _typed(bundles.MANIFEST, _parse(bundles.MANIFEST, _file(files, bundles.MANIFEST)), _Manifest)
    events = [_event(line) for line in _lines(files, bundles.EVENTS)]
    if not events:
        raise Invalid("The bundle has no events (events_missing).")
    named = (attestation.decision_id, attestation.workspace_id)
    claimed = {(event.body.decision_id, event.body.workspace_id) for event in events}
    if claimed | {(manifest.decision_id, manifest.workspace_id)} != {named}:
        raise Invalid("The bundle's files do not all name the same decision.")
    require_opening(events[0].body)
    head, notes = None, tuple[str, ...]()
    if is_ours(events[0].body):
        decision = check_chain(events, key)
        warnings = (f"The call {what}.",) if (what := doubt(decision)) else tuple[str, ...]()
        state = state_of(decision, events[-1].body.occurred_at, {})  # A bundle cannot tell what has happened since.
        notes = (story(decision, events, state),) if decision.approvals or state.halt_id else ()
        about: Json = {"tool": decision.tool, "verdict": decision.verdict, "status": state.status}
        word = state.status if decision.halt else state.word  # Whether it is still in force, only the ledger can say.
        about |= {"state": word, "halt": state.halt_id}
        head = _check_inclusion(files, events, key)
        held = f"({word}) is intact: {len(events)} events, all in a log of {head.size:,}."
    else:
        warnings, about = _check_core_events(files, events, manifest, key)
        held = f"is intact: {len(events)} events, signed by LoopGrid Core."
    if manifest.event_count not in (None, len(events)):
        raise Invalid(f"The manifest counts {manifest.event_count} events, and the bundle has {len(events)}.")
    details = {"decision_id": attestation.decision_id, **about, "events": len(events)}
    verified = Verified(f"{attestation.decision_id} {held}", (key.key_id,), details, warnings, notes)
    return CheckedBundle(verified, events, head)


def _check_attestation(files: Files, key: PublicKey) -> _Attestation:
    document = _parse(bundles.ATTESTATION, _file(files, bundles.ATTESTATION))
    attestation = _typed(bundles.ATTESTATION, document, _Attestation)
    digest = hashlib.sha256(_canonical({name: document[name] for name in _ATTESTED})).digest()
    by_key = attestation.signer == _Signer(key.key_id, key.algorithm) and key.signed(digest, attestation.signature)
    if not by_key or attestation.attestation_digest != digest.hex():
        raise Invalid(f"The attestation was altered, or was not signed by {key.key_id}.")
    schemas = (attestation.attestation_schema, attestation.bundle_schema, attestation.hash_algorithm)
    if schemas != (bundles.ATTESTATION_SCHEMA, bundles.BUNDLE_SCHEMA, "SHA-256"):
        raise BadInput(f"This release cannot check a bundle of the kind {', '.join(schemas)}.")
    for name in sorted(files.keys() - attestation.files.keys() - {bundles.ATTESTATION}):
        raise Invalid(f"{name} is not covered by the attestation.")
    for name, expected in attestation.files.items():
        if hashlib.sha256(_file(files, name)).hexdigest() != expected:
            raise Invalid(f"{name} was altered after it was attested.")
    return attestation


def _check_inclusion(files: Files, events: Sequence[Event], key: PublicKey) -> Head:
    try:
        head = open_checkpoint(_file(files, bundles.CHECKPOINT).decode(), [key])
    except (BadInput, UnicodeDecodeError):
        raise Invalid(f"{bundles.CHECKPOINT} is not a checkpoint.") from None
    document = _parse(bundles.INCLUSION, _file(files, bundles.INCLUSION))
    proofs = _typed(bundles.INCLUSION, document, dict[str, list[str]])
    for event in events:
        proof = proofs.get(str(event.seq))
        if proof is None or not includes(head.root, head.size, event.seq - 1, event.chain_hash, [*map(_hash, proof)]):
            raise Invalid(f"Event {event.seq} has no valid proof that it is in the log.")
    return head


def _check_core_events(
    files: Files, events: Sequence[Event], manifest: _Manifest, key: PublicKey
) -> tuple[tuple[str, ...], Json]:
    """The warnings, and what the call was as far as that is disclosed. Core signs no status."""
    for event in events:
        event.check(key)
    if any(earlier.seq >= later.seq for earlier, later in pairwise(events)):
        raise Invalid("The events are out of order.")
    links = [(event.seq, event.previous, event.chain_hash) for event in events]
    for line in _lines(files, "chain-witness.jsonl"):
        witness = _typed("A witness", line, _Node)
        previous, chain_hash = _hash(witness.proof.previous_chain_hash), _hash(witness.proof.chain_hash)
        linked = link(previous, _hash(witness.proof.content_hash)) == chain_hash
        if not linked or not key.signed(chain_hash, witness.proof.signature):
            raise Invalid(f"The witness for event {witness.seq} was altered.")
        links.append((witness.seq, previous, chain_hash))
    for (_, _, before), (seq, previous, _) in pairwise(sorted(links)):
        if previous != before:
            raise Invalid(f"The chain breaks before event {seq}: an event is missing or out of order.")
    if (checkpoint := manifest.checkpoint) and not key.signed(_hash(checkpoint.chain_hash), checkpoint.signature):
        raise Invalid("The checkpoint's signature does not match.")
    payloads = _disclosed_payloads(files, [event.body for event in events])
    _check_policy_digests(events, payloads)
    progress = follow_loopgrid((event.body.event_type, payloads[event.body.event_id]) for event in events[1:])
    warnings = {
        "The verdict is withheld, so the rules that depend on it were not checked.": progress.verdict == HIDDEN,
        "The RFC 3161 timestamp was not checked. loopgrid-verify can do that.": "timestamp.tsr" in files,
    }
    action = payloads[events[0].body.event_id].get("proposed_action")
    about = {
        "tool": action.get("tool") if isinstance(action, dict) else None,
        "verdict": None if progress.verdict == HIDDEN else progress.verdict,
    }
    unknown = dict.fromkeys(("status", "state", "halt"))
    return tuple(warning for warning, applies in warnings.items() if applies), about | unknown


def _disclosed_payloads(files: Files, bodies: Sequence[Body]) -> dict[str, Json]:
    payloads = {body.event_id: body.payload for body in bodies}
    commitments = {body.event_id: body.payload_commitment for body in bodies}
    for line in _lines(files, "disclosures.jsonl"):
        disclosure = _typed("A disclosure", line, _Disclosure)
        if hashlib.sha256(_canonical(disclosure.payload)).hexdigest() != commitments.get(disclosure.event_id):
            raise Invalid(f"The payload disclosed for {disclosure.event_id} is not the one that was signed.")
        payloads[disclosure.event_id] = disclosure.payload
    return payloads


def _check_policy_digests(events: Sequence[Event], payloads: Mapping[str, Json]) -> None:
    for body in (event.body for event in events if event.body.event_type == POLICY_EVALUATED):
        verdict = payloads[body.event_id]
        policy = {name: verdict.get(name) for name in ("policy_id", "version", "rule")}
        digest = hashlib.sha256(
            _canonical({"workspace_id": verdict.get("workspace_id") or body.workspace_id, **policy})
        )
        if verdict.get("policy_digest") and verdict["policy_digest"] != digest.hexdigest():
            raise Invalid("The verdict's policy_digest is not the digest of the policy that it names.")


def _event(line: Any) -> Event:
    node = _typed("An event", line, _Node)
    signed, proof = _canonical({name: line.get(name) for name in Body.__struct_fields__}), node.proof
    if _hash(proof.content_hash) != hashlib.sha256(signed).digest():
        raise Invalid(f"Event {node.seq} was altered: its hash does not match.")
    hashes = _hash(proof.previous_chain_hash), _hash(proof.chain_hash)
    return Event(node.seq, parse_body(node.seq, signed), signed, *hashes, proof.signature, proof.key_id)


def _file(files: Files, name: str) -> bytes:
    if name not in files:
        raise Invalid(f"The bundle has no {name}.")
    return files[name]


def _lines(files: Files, name: str) -> list[Any]:
    # Only a newline ends a line: U+2028 is ordinary text inside JSON.
    return [_parse(name, line) for line in files.get(name, b"").split(b"\n") if line.strip()]


def _parse(name: str, data: bytes) -> Any:
    try:
        return json.loads(data, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError):
        raise Invalid(f"{name} is not valid JSON, or repeats a key.") from None


def _typed(name: str, document: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(document, kind)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"{name} is malformed: {error}.") from None


def _canonical(document: object) -> bytes:
    try:
        return canonical(document)
    except (ValueError, RecursionError):
        raise Invalid("The bundle holds JSON that has no canonical form.") from None


def _hash(text: str) -> bytes:
    try:
        if len(digest := bytes.fromhex(text)) == 32:
            return digest
    except ValueError:
        pass
    raise Invalid("The bundle holds a hash that is not 64 hex digits.")
