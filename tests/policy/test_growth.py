"""The work of one call does not grow with what it never reads. These count operations."""

from unittest.mock import Mock

from spanseal import Call
from spanseal.ledger import transaction
from spanseal.policy import conditions
from spanseal.policy.loader import load_policy
from spanseal.policy.rules import Selector
from spanseal.testing import call

from support.plain import denial


def counted(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **more: calls.append(given) or real(*given, **more))
    return calls


def test_only_a_tools_own_rules_are_tried_and_on_one_conversion_of_its_arguments(monkeypatch):
    tools = [*(f"other_{n}" for n in range(20)), "t", "t, t", "'*'", "'[t]', x", "'o*'"]
    rules = "".join(
        f"- {{id: r{n}, tools: [{tool}], when: args.n == {n}, effect: deny}}\n" for n, tool in enumerate(tools)
    )
    policy = load_policy("policy.yaml", f"default: allow\nrules:\n{rules}".encode())
    assert [policy.decide(Call("t", {"n": n})).effect for n in range(19, 25)] == ["allow", *["deny"] * 4, "allow"]
    tried, runtime = counted(monkeypatch, Selector, "match"), Mock(wraps=conditions._environment(conditions.OF_A_RULE))
    monkeypatch.setattr(conditions, "_environment", lambda _: runtime)
    policy.decide(Call("t", {"n": -1}))
    assert (len(tried), runtime.Activation.call_count) == (4, 1)


async def test_halts_and_waiting_calls_are_not_verified_anew_however_many_there_are(any_world, monkeypatch):
    monkeypatch.setattr(transaction, "MAX_REMEMBERED_DECISIONS", 8)
    bridge = any_world.bridge("default: ask\nrules: [{id: free, tools: [get_order], effect: allow}]")
    assert denial(bridge, "get_order") is None
    for n in range(10):
        assert any_world.cli("halt", "--tool", f"other_{n}", "--reason", "Fraud.").exit_code == 0
    agent = any_world.agent(bridge, [call("refund", order=n, amount=1) for n in range(12)])
    await agent.run("Refund them.", session=agent.create_session())
    assert len(bridge.approvals.pending()) == 12
    verified = counted(monkeypatch, transaction, "check_chain")
    assert denial(bridge, "get_order") is None
    assert (len(bridge.approvals.pending()), verified) == (12, [])
