"""The canonical encoding of committed values."""

import base64
import dataclasses
import datetime
import enum
import json
import uuid
from decimal import Decimal
from functools import cache

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from loopgrid_verify.verifier import canonical_json
from pydantic import BaseModel

from spanseal.evidence.canonical import Unencodable, canonical, canonical_payload, encode, plain
from spanseal.evidence.events import GENESIS, Actor, Draft, unsigned_event

from support import released

keys = st.text(max_size=4) | st.sampled_from(["$bytes", "$$bytes", "$number"])
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=4)
    | st.binary(max_size=3)
    | st.decimals(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)


def meaning(value):
    """An independent statement of which values are the same."""
    if isinstance(value, dict):
        return "object", {key: meaning(item) for key, item in value.items()}
    if isinstance(value, list):
        return "array", [meaning(item) for item in value]
    if type(value) in (int, float, Decimal):
        number = Decimal(str(value))
        return "number", "nan" if number.is_nan() else number
    return type(value).__name__, value


def decoded(value):
    """Reads an encoding back, by the rules in the format's documentation."""
    if isinstance(value, list):
        return [decoded(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"$bytes"}:
        return base64.b64decode(value["$bytes"])
    if value.keys() == {"$number"}:
        return Decimal(value["$number"])
    return {key.removeprefix("$"): decoded(item) for key, item in value.items()}


@given(values)
def test_an_encoding_loses_nothing_so_different_values_never_share_one(value):
    assert meaning(decoded(json.loads(encode(value)))) == meaning(value)


@cache
def released_encode():
    names = {"__name__": "released"}
    exec((released.folder(1) / "canonical.py.txt").read_text(), names)
    return names["encode"]


@given(values | st.floats() | st.integers(-(10**320), 10**320) | st.text(st.characters(codec=None)))
def test_released_commitments_still_open(value):
    names = [*map(chr, range(0xA1)), "\u2028", "\uffff", "\U0001f600"]
    for whole in (value, dict.fromkeys(names, value), [value, "\ud800"]):
        assert encode(whole) == released_encode()(whole)


@given(values)
def test_what_a_policy_reads_encodes_to_what_is_committed(value):
    assert encode(plain(value)) == encode(value)


@given(st.dictionaries(keys, values))
def test_the_order_of_keys_does_not_matter(value):
    assert encode(dict(reversed(value.items()))) == encode(value)


@given(st.floats(allow_nan=False))
def test_a_number_is_the_same_in_every_type(number):
    assert encode(number) == encode(Decimal(repr(number)))


@given(
    st.recursive(
        st.none() | st.floats(allow_nan=False, allow_infinity=False) | st.integers() | st.text(),
        lambda inner: st.dictionaries(st.text(), inner),
    )
)
def test_canonical_json_is_loopgrids(document):
    assert canonical(document) == canonical_payload(document) == canonical_json(document)


@pytest.mark.parametrize("value", [1e16, 1e-7, -0.0, 5.0, 10**40, (1, 2), {2: "a", 10: "b"}, "\x7f\u2028", "\ud800"])
def test_a_payload_is_canonical_where_the_fast_encoder_differs(value):
    assert canonical_payload({"value": value}) == canonical({"value": value})


@pytest.mark.parametrize("value", [float("nan"), b"bytes", Decimal(1), {1}, datetime.date(2026, 1, 1)])
def test_a_payload_takes_nothing_that_json_lacks(value):
    with pytest.raises((TypeError, ValueError)):
        canonical_payload({"value": value})


class Colour(enum.Enum):
    RED = "red"


class Model(BaseModel):
    day: datetime.date
    count: int = 1


@dataclasses.dataclass
class Point:
    x: float


@pytest.mark.parametrize(
    "value",
    [
        *(2**63 - 1, 2**63, 10**308, True, 1.0, {3, 20, 100}, (1, "a"), {1: "a"}, {"$a": "$b"}, b"a", Decimal(1)),
        *(Colour.RED, enum.IntEnum("Size", "S").S, enum.StrEnum("Side", "left").left, Point(1), uuid.UUID(int=1)),
        *(datetime.date(2026, 1, 1), json.loads("[" * 6 + "]" * 6), json.loads("[" * 60 + "]" * 60)),
    ],
)
def test_a_value_of_each_type_is_encoded_as_released(value):
    for whole in (value, {"b": [value], "a": "text"}):
        assert encode(whole) == released_encode()(whole)


@pytest.mark.parametrize(
    ("value", "encoded"),
    [
        (
            [25, 25.0, Decimal("25.00"), -0.0, 1e22, 0.1, Decimal("0.10"), 1e-7],
            b"[25,25,25,0,10000000000000000000000,0.1,0.1,1e-07]",
        ),
        (Decimal("0.10000000000000000001"), b'{"$number":"0.10000000000000000001"}'),
        (
            [Decimal("1e999999"), float("nan"), -float("inf")],
            b'[{"$number":"1E+999999"},{"$number":"nan"},{"$number":"-inf"}]',
        ),
        (b"\x00\xff", b'{"$bytes":"AP8="}'),
        ({"$bytes": "AP8="}, b'{"$$bytes":"AP8="}'),
        (datetime.datetime(2026, 3, 1, 12, tzinfo=datetime.UTC), b'"2026-03-01T12:00:00Z"'),
        (Model(day=datetime.date(2026, 3, 1)), b'{"count":1,"day":"2026-03-01"}'),
        ((Colour.RED, Point(1.0), {2, 1}, {1: True}), b'["red",{"x":1},[1,2],{"1":true}]'),
        (uuid.UUID(int=1), b'"00000000-0000-0000-0000-000000000001"'),
        ("\u00e9\u2028\ud800", b'"\xc3\xa9\xe2\x80\xa8\xed\xa0\x80"'),
    ],
)
def test_the_documented_encodings(value, encoded):
    assert encode(value) == encoded


def test_values_without_a_canonical_form_are_refused():
    loop, unread = [], iter([1])
    loop.append(loop)
    for value in (loop, object(), unread, {1: "a", "1": "b"}):
        with pytest.raises(Unencodable):
            encode(value)
    assert next(unread) == 1


@given(st.text(), st.dictionaries(st.text(), st.floats(allow_nan=False, allow_infinity=False) | st.text()))
def test_an_events_signed_bytes_are_loopgrids(text, payload):
    text += "".join(map(chr, range(0xA1))) + "\u2028\ufeff\U0001f600"
    event = unsigned_event(Draft(text, Actor(text, text), payload, text, text), text, text, 1, GENESIS, "key")
    assert event.signed == canonical_json(msgspec.to_builtins(event.body))
