"""A call reads only the keys of a fact that its rules ask for, and its verdict names only their look-ups."""

import asyncio

import pytest

from spanseal import Call
from spanseal.ledger.keyring import Secret
from spanseal.policy.conditions import noting_keys
from spanseal.policy.loader import load_policy

from support.plain import denial

POLICY = """default: deny
facts:
  - {id: next, tools: [get], key: args.key, value: result}
rules:
  - {id: look-ups, tools: [get], effect: allow}
  - {id: r, tools: [use], effect: allow, when: "%s"}
"""
ALL = list(range(8))


@pytest.mark.parametrize(
    ("when", "read"),
    [
        ("facts.next[args.key] == 3", [2]),
        ("args.key in facts['next'] && !(99 in facts.next)", [2]),
        ("facts.next[double(args.key)] == 3 || facts.next[5] == 6", [2]),
        ("(args.key > 0 ? 1 : 0) + args.keys[0] in facts.next", [2]),
        ("facts.next[facts.next[args.key]] in facts.next", [2, 3, 4]),
        ("facts.next[facts.next[facts.next[facts.next[facts.next[1]]]]] == 6", [1, 2, 3, 4, 5]),
        ("args.keys.all(key, key in facts.next)", [1, 3, 4, 6, 7]),
        ("'facts.next' != '' && facts // [0]\\n .next[ 2 ] == 3", [2]),
        ("size(facts.next) == 8", ALL),
        ("facts.next.exists(key, facts.next[key] == 3)", ALL),
        ("[facts].all(all, size(all.next) == 8)", ALL),
    ],
)
def test_a_verdict_names_the_look_ups_that_were_read(any_world, when, read):
    bridge = any_world.bridge(POLICY % when)
    with bridge.run():
        for key in ALL:
            denial(bridge, "get", key + 1, key=key)
        assert denial(bridge, "use", key=2, keys=[1, 3, 4, 6, 7]) is None
    *look_ups, used = any_world.decisions()
    (verdict,) = any_world.payloads(used, "policy_evaluated")
    assert verdict["facts_from"] == sorted(look_ups[key].decision_id for key in read)


def test_a_key_that_is_there_is_never_taken_for_missing(world):
    bridge = world.bridge(POLICY % "args.keys.all(key, !(key in facts.next))")
    with bridge.run():
        for key in (7, "seven"):
            denial(bridge, "get", 1, key=key)
        assert denial(bridge, "use", keys=[1, "7", True, 7.5]) is None
        for keys in ([1, 7], ["seven"], [*range(100, 400), 7]):
            assert "No rule allows" in denial(bridge, "use", keys=keys)


def test_keys_are_noted_only_for_the_call_at_hand():
    policy = load_policy("policy.yaml", (POLICY % "facts.next[args.key] == 1").encode())
    with noting_keys() as asked:
        policy.decide(Call("use", {"key": "a"}))
    policy.decide(Call("use", {"key": "b"}))
    assert asked == {("next", "a")}


async def test_many_look_ups_and_uses_at_once_each_open_one_value(world, monkeypatch):
    bridge, opened, decrypt = world.bridge(POLICY % "facts.next[args.key] == 1"), [], Secret.decrypt
    monkeypatch.setattr(Secret, "decrypt", lambda *given: opened.append(1) or decrypt(*given))

    async def get_and_use(key):
        for tool in ("get", "use"):
            async with bridge.authorize(tool, {"key": key}) as permit:
                permit.result = 1

    async with bridge.run():
        await asyncio.gather(*map(get_and_use, range(50)))
    assert len(opened) == 50
