"""What policies have learned from results, encrypted. Nothing is evicted: what does not fit marks its fact as full."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sized
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import msgspec

from spanseal.evidence.clock import Clock
from spanseal.evidence.events import Event, timestamp
from spanseal.ledger.keyring import Secret
from spanseal.ledger.transaction import Transaction

MAX_KEYS_PER_FACT = 1000
MAX_ENTRY_BYTES = 16_384
_OVERFLOW = ""  # In place of an entry's digest.
_IN_DOUBT = 0  # In place of a row's seq.
_PADDING_BYTES = 64
_VOUCHED_BYTES = 12  # Of each value's keyed digest.
_SAME_TIME = timedelta(seconds=2)  # A result is dated by its own machine, which may be this little ahead.


class Stored(NamedTuple):
    seq: int  # The event that taught it, so that a later value replaces an earlier one.
    scope: str
    entry: str
    decision_id: str
    value: bytes


def scope_key(secret: Secret, workspace_id: str, subject: str | None, owner: str, fact: str) -> str:
    """`owner` is a conversation, or a run that has none."""
    return secret.derive(f"facts/{(workspace_id, subject, owner, fact)!r}").hex()[:32]


def _entry(secret: Secret, scope: str, key: str | int) -> str:
    return secret.derive(f"fact/{scope}/{key!r}").hex()[:32]


def learn(tx: Transaction, scope: str, key: str | int, value: bytes | None, result: Event, lifetime: timedelta) -> None:
    """`value` is in MessagePack. None removes the older value, in whichever of a call's scopes that is."""
    seq, decision_id = result.seq, result.body.decision_id
    now, at = tx.now, result.body.occurred_at
    until = timestamp(datetime.fromisoformat(at) + lifetime)
    entry, packed = _entry(tx.secret, scope, key), msgspec.msgpack.encode((key, value))
    if tx.records.is_erased(decision_id):  # While it ran. What it would have replaced is out of date all the same.
        tx.database.run("DELETE FROM facts WHERE scope = ? AND entry = ?", scope, entry)
        return
    query = "SELECT count(*) FROM facts WHERE scope = ?"
    [(others,)] = tx.database.run(query, scope)  # The index alone has this, and it mostly settles the matter.
    if others >= MAX_KEYS_PER_FACT:
        [(others,)] = tx.database.run(
            f"{query} AND entry NOT IN (?, ?) AND expires_at > ?", scope, entry, _OVERFLOW, now
        )
    if others >= MAX_KEYS_PER_FACT or len(packed) > MAX_ENTRY_BYTES:
        tx.database.run("DELETE FROM facts WHERE scope = ? AND entry = ?", scope, entry)
        entry, packed = _OVERFLOW, msgspec.msgpack.encode(None)
    _put(tx, Stored(seq, scope, entry, decision_id, packed), at, until)


def digests(secret: Secret, forms: Iterable[str]) -> bytes:
    """All that is kept of vouched values."""
    key = secret.derive("vouched")
    encoded = (each.encode("utf-8", "surrogatepass") for each in forms)
    return b"".join(sorted(hashlib.blake2b(each, key=key, digest_size=_VOUCHED_BYTES).digest() for each in encoded))


def vouch(tx: Transaction, scopes: Iterable[str], values: bytes, decision_id: str, lifetime: timedelta) -> None:
    """`values` are `digests`. They have one row, which goes when that decision is erased."""
    for scope in () if tx.records.is_erased(decision_id) else scopes:
        entry = _entry(tx.secret, scope, hashlib.sha256(values).hexdigest())
        _put(tx, Stored(_IN_DOUBT + 1, scope, entry, decision_id, values), tx.now, timestamp(tx.clock.now + lifetime))


def vouches(secret: Secret, rows: Iterable[Stored]) -> Callable[[str], bool]:
    """Whether a form is among those of the rows. What a restore has put in doubt is not."""
    values = [_unsealed(secret, row) for row in rows if not _is_mark(row)]

    def knows(form: str) -> bool:
        digest = digests(secret, [form])
        return any(digest in each for each in values)

    return knows


def _unsealed(secret: Secret, row: Stored) -> bytes:
    packed, _ = msgspec.msgpack.decode(secret.decrypt(f"{row.scope}/{row.entry}/{row.decision_id}", row.value))
    return bytes(packed)


def doubt(tx: Transaction, scope: str, decision_id: str, lifetime: timedelta) -> None:
    """Makes a fact unknown while a result that would teach it cannot be written. It outlasts every older value."""
    mark = Stored(_IN_DOUBT, scope, decision_id, decision_id, msgspec.msgpack.encode(None))
    _put(tx, mark, tx.now, timestamp(tx.clock.now + lifetime))
    query = """UPDATE facts SET kept_until = (SELECT max(kept_until) FROM facts WHERE scope = ?)
        WHERE scope = ? AND entry = ?"""
    tx.database.run(query, scope, scope, decision_id)  # A waiting call can still read an older value.


def doubt_all(tx: Transaction) -> None:
    """A restored ledger may have lost the results that replaced them. Each key is unknown until it is learned again."""
    tx.database.run("UPDATE facts SET seq = ?", _IN_DOUBT)


def settle_doubt(tx: Transaction, scope: str, decision_id: str) -> None:
    tx.database.run_later("DELETE FROM facts WHERE scope = ? AND entry = ?", [(scope, decision_id)])


def _put(tx: Transaction, row: Stored, at: str, until: str) -> None:
    padded = msgspec.msgpack.encode((row.value, bytes(-len(row.value) % _PADDING_BYTES)))
    value = tx.secret.encrypt(f"{row.scope}/{row.entry}/{row.decision_id}", padded)
    tx.database.run_later(
        "INSERT INTO facts VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (scope, entry) DO UPDATE SET "
        "seq = excluded.seq, decision_id = excluded.decision_id, value = excluded.value, "
        "learned_at = excluded.learned_at, expires_at = excluded.expires_at, kept_until = "
        "CASE WHEN facts.kept_until > excluded.kept_until THEN facts.kept_until ELSE excluded.kept_until END",
        [(row.scope, row.entry, row.seq, row.decision_id, value, until, until, at)],
    )


def recall(tx: Transaction, scopes: Mapping[str, Iterable[str | int] | None], asked_at: str | None) -> list[Stored]:
    """Oldest first. A call that has waited since `asked_at` also gets what was kept for it.

    `scopes` has the keys that are wanted of each, or None for all. The marks of an unknown fact always come too.
    """
    if not scopes:
        return []
    whole = [scope for scope, keys in scopes.items() if keys is None]
    entries = [_OVERFLOW, *(_entry(tx.secret, scope, key) for scope, keys in scopes.items() for key in keys or ())]
    # Each has an index of its own, so they are not joined by OR.
    parts = [(f"entry IN ({_places(entries)})", [*scopes], entries), ("entry = decision_id", [*scopes], [])]
    parts += [("TRUE", whole, [])] if whole else []
    query = " UNION ".join(
        f"""SELECT seq, scope, entry, decision_id, value, learned_at, expires_at, kept_until FROM facts
        WHERE scope IN ({_places(among)}) AND {wanted} AND kept_until > ? AND expires_at > ?"""  # noqa: S608
        for wanted, among, _ in parts
    )
    times, found = (tx.now, min(tx.now, asked_at or tx.now)), []
    values = [value for _, among, more in parts for value in (*among, *more, *times)]
    for *row, learned_at, expires_at, kept_until in tx.database.run(query, *values):
        since, until, kept = map(datetime.fromisoformat, (learned_at, expires_at, kept_until))
        is_void = tx.clock.is_over(since, kept if asked_at else until) or tx.clock.is_yet_to_come(since, until)
        if _is_mark(stored := Stored(*row)) or not is_void:
            found.append(stored)
    return sorted(found)


def opened(
    secret: Secret, rows: Iterable[Stored], fact_of: Mapping[str, str]
) -> tuple[dict[str, dict[str | int, Any] | None], dict[tuple[str, str | int], str]]:
    """The facts by id, with None for one that overflowed or is in doubt, and the decision that taught each key."""
    latest: dict[tuple[str, str | int], tuple[bytes | None, str]] = {}
    overflowed: dict[str, None] = {}
    for row in rows:
        if _is_mark(row):
            overflowed[fact_of[row.scope]] = None
            continue
        key, value = msgspec.msgpack.decode(_unsealed(secret, row))
        latest[fact_of[row.scope], key] = value, row.decision_id
    facts: dict[str, dict[str | int, Any]] = {fact: {} for fact in fact_of.values()}
    for (fact, key), (value, _) in latest.items():
        if value is not None:
            facts[fact][key] = msgspec.msgpack.decode(value)
    return {**facts, **overflowed}, {entry: teacher for entry, (value, teacher) in latest.items() if value is not None}


def keep(tx: Transaction, scopes: Iterable[str], now: str, until: str) -> None:
    """What a waiting call was judged on lasts for as long as it can be resumed."""
    for scope in scopes:
        query = "UPDATE facts SET kept_until = ? WHERE scope = ? AND expires_at > ? AND kept_until < ?"
        tx.database.run_later(query, [(until, scope, now, until)])


def sweep(tx: Transaction, passed: str, most: int) -> int:
    if not tx.clock.is_behind:
        _redate_those_ahead(tx)
    ended = "SELECT scope, entry FROM facts WHERE kept_until <= ? LIMIT ?"
    return len(tx.database.run(f"DELETE FROM facts WHERE (scope, entry) IN ({ended}) RETURNING 1", passed, most))  # noqa: S608


def _redate_those_ahead(tx: Transaction) -> None:
    """They were learned under a clock that is no longer believed, and must not count once their dates come round."""
    query = (
        "SELECT scope, entry, learned_at, expires_at FROM facts WHERE learned_at > ? AND entry NOT IN (?, decision_id)"
    )
    back = tx.clock.went_back_to
    for scope, entry, *period in tx.database.run(query, timestamp(tx.clock.now + _SAME_TIME), _OVERFLOW):
        since, until = map(datetime.fromisoformat, period)
        end = timestamp(back if Clock.at(back).is_yet_to_come(since, until) else back + (until - since))
        update = "UPDATE facts SET learned_at = ?, expires_at = ?, kept_until = ? WHERE scope = ? AND entry = ?"
        tx.database.run_later(update, [(timestamp(back), end, end, scope, entry)])


def _is_mark(row: Stored) -> bool:
    """It says that the fact is unknown."""
    return row.entry == _OVERFLOW or row.seq == _IN_DOUBT


def _places(values: Sized) -> str:
    return ", ".join("?" * len(values))
