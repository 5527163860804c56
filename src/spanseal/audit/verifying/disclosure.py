"""Opens one commitment: a value, with the salt that only it was committed under."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from spanseal.audit.text import read_text
from spanseal.errors import BadInput, Invalid
from spanseal.evidence import events as ev
from spanseal.evidence.canonical import canonical, encode, without_repeats
from spanseal.evidence.commitments import PAYLOAD_KEYS, SALTED_DIGEST, SCHEME_KEY, Field, Salts, commitment
from spanseal.evidence.events import Event
from spanseal.evidence.extracts import Seq

MAX_VALUE_BYTES = 32_000_000
MAX_DISCLOSURE_BYTES = 8 * MAX_VALUE_BYTES  # Escapes make a value longer.

# Where each field is committed to, and what the value is there. Other payloads can be the host's own.
_MEANINGS: dict[tuple[Field, str], str] = {
    ("arguments", ev.CREATED): "the arguments that were proposed",
    ("arguments", ev.REQUESTED): "the arguments that were cleared to run",
    ("arguments", ev.INCIDENT): "the arguments of an attempt that was refused",
    ("claims", ev.CREATED): "the subject's claims when the call was proposed",
    ("claims", ev.REQUESTED): "the subject's claims when the call was cleared to run",
    ("result", ev.EXECUTED): "the tool's result",
    ("result", ev.RESULT): "the tool's error",
    ("shown", ev.EXECUTED): "what the model got in place of the tool's result",
    ("shown", ev.RESULT): "what the model got in place of the tool's error",
    ("prompt", ev.MODEL_COMPLETED): "the prompt",
    ("reply", ev.MODEL_COMPLETED): "the model's reply",
}


class Disclosure(Struct, frozen=True, forbid_unknown_fields=True):
    """`value` is in its encoded form, so that its canonical JSON is what was committed to."""

    format: Literal["spanseal/disclosure/1"]
    decision_id: str
    event_id: str
    field: Field
    # Of a fixed length, or the start of a value could be passed off as the end of its salt.
    salt: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    value: Any

    def dump(self) -> bytes:
        text = json.dumps(msgspec.structs.asdict(self), indent=2, ensure_ascii=False) + "\n"
        return text.encode("utf-8", "backslashreplace")  # A lone surrogate becomes its JSON escape.


class _Line(Struct, frozen=True, forbid_unknown_fields=True):
    """A disclosure in an extract, with the place of its event."""

    seq: Seq
    disclosure: Disclosure


def disclosure_line(seq: int, disclosure: Disclosure) -> bytes:
    return json.dumps({"seq": seq, "disclosure": msgspec.structs.asdict(disclosure)}).encode() + b"\n"


def parse_disclosure(line: bytes) -> tuple[int, Disclosure]:
    parsed = msgspec.convert(_loaded(line.decode()), _Line)
    canonical(parsed.disclosure.value)
    return parsed.seq, parsed.disclosure


def make_disclosure(events: Sequence[Event], salts: Salts, field: Field, text: str) -> Disclosure:
    """`text` is the value as JSON or as plain text. Only one reading of it can match a commitment."""
    decision_id = events[0].body.decision_id
    committed = [event for event in events if _commitment(event, field)]
    if not committed:
        elsewhere = " A call's prompt and reply are in its parent run." if field in ("prompt", "reply") else ""
        raise BadInput(f"{decision_id} has no commitment to any {field}.{elsewhere}")
    for encoded in _readings(text, field):
        for event in committed:
            if _opens(event, field, salt := salts.salt(event_id := event.body.event_id, field), encoded):
                value = json.loads(encoded)
                return Disclosure("spanseal/disclosure/1", decision_id, event_id, field, salt.hex(), value)
    hint = " Give them as a JSON object, with the tool's defaults filled in." if field == "arguments" else ""
    raise Invalid(f"{decision_id} did not commit to this as its {field}, under the secret in the keys folder.{hint}")


def read_disclosure(path: Path) -> Disclosure:
    text = read_text(path, MAX_DISCLOSURE_BYTES)
    try:
        disclosure = msgspec.convert(_loaded(text), Disclosure)
        canonical(disclosure.value)
    except json.JSONDecodeError as error:
        raise BadInput(f"{path}:{error.lineno}: this is not JSON: {error.msg.removesuffix(' at')}.") from None
    except ArithmeticError:
        raise BadInput(f"{path}: this is not a disclosure: a number is out of range.") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}: this is not a disclosure: {error}.") from None
    return disclosure


def check_disclosure(disclosure: Disclosure, events: Sequence[Event]) -> str:
    """Says what the value is to `events`, which must have been verified."""
    decision_id = events[0].body.decision_id
    if disclosure.decision_id != decision_id:
        raise Invalid(f"The disclosure is for {disclosure.decision_id}, and this is {decision_id}.")
    salt, encoded = bytes.fromhex(disclosure.salt), canonical(disclosure.value)
    for event in events:
        if event.body.event_id == disclosure.event_id and _opens(event, disclosure.field, salt, encoded):
            return f"{_MEANINGS[disclosure.field, event.body.event_type]} (event {event.seq})"
    raise Invalid(f"The disclosed value is not the one that {decision_id} committed to as its {disclosure.field}.")


def _opens(event: Event, field: Field, salt: bytes, encoded: bytes) -> bool:
    is_of_digest = (
        field in ("result", "shown", "prompt", "reply") and event.body.payload.get(SCHEME_KEY) == SALTED_DIGEST
    )
    return commitment(salt, hashlib.sha256(encoded).digest() if is_of_digest else encoded) == _commitment(event, field)


def _commitment(event: Event, field: Field) -> object:
    body = event.body
    holder = body.payload.get("proposed_action") if body.event_type == ev.CREATED else body.payload
    known = (field, body.event_type) in _MEANINGS and isinstance(holder, dict)
    return holder.get(PAYLOAD_KEYS[field]) if known and holder else None


def _readings(text: str, field: Field) -> Iterator[bytes]:
    with suppress(ValueError, ArithmeticError, RecursionError):
        yield encode(json.loads(text, parse_float=Decimal))
        yield canonical(json.loads(text))  # Already encoded, with tags such as `$bytes`.
    # An editor or a shell may have changed the line endings, or added one.
    unix = text.replace("\r\n", "\n")
    for plain in dict.fromkeys((text, unix, unix.removesuffix("\n"), unix.strip())):
        yield encode(plain)
        if field == "reply":
            yield encode([{"role": "assistant", "contents": [{"type": "text", "text": plain}]}])


def _loaded(text: str) -> Any:
    return json.loads(text, object_pairs_hook=without_repeats, parse_float=_number)


def _number(text: str) -> object:
    """As it is encoded: 25.0 is 25, and digits that a double would round away still count."""
    return json.loads(encode(Decimal(text)))
