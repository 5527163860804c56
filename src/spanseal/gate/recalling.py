"""Asks the policy about a call, and reads from the ledger only the history and the facts that it looks at."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from spanseal.evidence.refusals import Refusal
from spanseal.gate.memory import Memory, Recalled
from spanseal.ledger.state import facts
from spanseal.ledger.writer import Writer
from spanseal.policy.combined import Policies, Reads
from spanseal.policy.conditions import FactKeys, noting_keys
from spanseal.policy.protocol import Call, Ruling

# One key's value can name the next key. Past either bound, it is cheaper to read the whole fact.
MAX_ROUNDS_BY_KEY = 3
MAX_KEYS_READ_SINGLY = 200


class Ruled(NamedTuple):
    ruling: Ruling | Refusal | None
    call: Call  # With the history and the facts that were read.
    reads: Reads
    recalled: Recalled
    facts_from: list[str]


async def rule(
    writer: Writer, policies: Policies, memory: Memory, call: Call, asked_at: str | None, refusal: Refusal | None
) -> Ruled:
    """With a `refusal`, the policy is not asked."""
    reads = policies.reads(call.tool)
    if refusal or not policies.members:
        return Ruled(refusal, call, Reads(False, frozenset()), Recalled(), [])
    by_key, recalled, rounds = set(reads.keys), Recalled(), 0
    with noting_keys() as asked:
        for file in policies.files if by_key else ():
            file.look_up_facts(call)
    while True:
        reads = _widened(reads, asked, rounds := rounds + 1)
        if memory.is_kept and any(reads):
            recalled, _ = await writer.commit(partial(memory.recall, reads=reads, asked_at=asked_at), sync=False)
        known, teachers = facts.opened(writer.secret, recalled.rows, memory.scopes(reads.facts))
        known = {fact: known.get(fact, {}) for fact in reads.facts}
        call = replace(call, history=tuple(sorted(recalled.started)), facts=known)
        with noting_keys() as asked:
            ruling = await policies.rule(call, recalled.under_way)
        if all(key in reads.keys[fact] for fact, key in asked if fact in reads.keys):
            break
    read = {entry: teacher for entry, teacher in teachers.items() if entry in asked or entry[0] not in by_key}
    if by_key:  # A waiting call may keep these, and `erase` finds that copy by `facts_from`.
        call = replace(call, facts={fact: _only(read, fact, values) for fact, values in known.items()})
    return Ruled(ruling, call, reads, recalled, sorted(set(read.values())))


def _widened(reads: Reads, asked: FactKeys, rounds: int) -> Reads:
    wanted = {fact: keys | {key for of, key in asked if of == fact} for fact, keys in reads.keys.items()}
    few = {fact: keys for fact, keys in wanted.items() if len(keys) <= MAX_KEYS_READ_SINGLY}
    return reads._replace(keys=few if rounds <= MAX_ROUNDS_BY_KEY else {})


def _only(
    read: Collection[tuple[str, str | int]], fact: str, values: dict[str | int, Any] | None
) -> dict[str | int, Any] | None:
    return values and {key: value for key, value in values.items() if (fact, key) in read}
