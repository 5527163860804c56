"""Writes a LoopGrid evidence bundle, with the log's checkpoint and inclusion proofs as extra attested files."""

import base64
import hashlib
import io
import json
import zipfile
from collections.abc import Mapping, Sequence

from spanseal.evidence.canonical import Json, canonical
from spanseal.evidence.checkpoints import Head, sign_checkpoint
from spanseal.evidence.events import Event
from spanseal.evidence.signing import Signer
from spanseal.evidence.summary import summary

BUNDLE_SCHEMA = "loopgrid/evidence-bundle/2"
ATTESTATION_SCHEMA = "loopgrid/bundle-attestation/1"

MANIFEST = "manifest.json"
ATTESTATION = "bundle-attestation.json"
EVENTS = "events.jsonl"
PUBLIC_KEY = "public-key.pem"
CHECKPOINT = "log/checkpoint"
INCLUSION = "log/inclusion.json"
# An earlier head is WITNESSED, its size, and each of these endings.
WITNESSED = "log/witnessed/"
COSIGNED, CONSISTENCY, STAMP = ".checkpoint", ".consistency", ".tsr"

_README = b"""This bundle holds the signed record of one decision about an AI agent's action.

Check it against a public key that you got from the operator by another route:

    spanseal verify BUNDLE.zip --key operator.pem
    loopgrid-verify BUNDLE.zip --trusted-public-key operator.pem

The key inside the bundle shows only that the files agree with each other.
"""


def bundle_files(
    events: Sequence[Event],
    head: Head,
    proofs: Sequence[Sequence[bytes]],
    signer: Signer,
    witnessed: Mapping[str, bytes] | None = None,
) -> dict[str, bytes]:
    """The files of one decision's bundle. `proofs` holds each event's audit path to `head`."""
    key, opening = signer.public_key, events[0].body
    described = summary([event.body for event in events])
    inclusion = {str(event.seq): [node.hex() for node in proof] for event, proof in zip(events, proofs, strict=True)}
    manifest = {
        "bundle_schema": BUNDLE_SCHEMA,
        "version": "3.0-draft",
        "decision_id": opening.decision_id,
        "workspace_id": opening.workspace_id,
        "event_count": len(events),
        "lifecycle": described["lifecycle"],
        "signer": {"key_id": key.key_id, "algorithm": key.algorithm},
        "bundle_integrity": {"mode": "signed_file_attestation"},
        "files": {
            "signed_events": EVENTS,
            "public_key": PUBLIC_KEY,
            "log_checkpoint": CHECKPOINT,
            "log_inclusion": INCLUSION,
        },
    }
    # ASCII escapes leave the hashes as they are, and keep LoopGrid's verifier from splitting lines at U+2028.
    lines = "".join(json.dumps(event.document(key.algorithm)) + "\n" for event in events)
    files = {
        MANIFEST: _pretty(manifest),
        EVENTS: lines.encode(),
        PUBLIC_KEY: key.pem,
        CHECKPOINT: sign_checkpoint(head, signer).encode(),
        INCLUSION: _pretty(inclusion),
        **(witnessed or {}),
        "README.txt": _README,
    }
    return attested(files, opening.decision_id, opening.workspace_id, signer)


def attested(files: Mapping[str, bytes], decision_id: str, workspace_id: str, signer: Signer) -> dict[str, bytes]:
    """`files` and the signed list of their digests."""
    key = signer.public_key
    body = {
        "attestation_schema": ATTESTATION_SCHEMA,
        "bundle_schema": BUNDLE_SCHEMA,
        "decision_id": decision_id,
        "workspace_id": workspace_id,
        "hash_algorithm": "SHA-256",
        "files": {name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
        "signer": {"key_id": key.key_id, "algorithm": key.algorithm},
    }
    digest = hashlib.sha256(canonical(body)).digest()
    proof = {"attestation_digest": digest.hex(), "signature": base64.b64encode(signer.sign(digest)).decode()}
    return {**files, ATTESTATION: _pretty(body | proof)}


def zipped(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def _pretty(document: Json) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"
