"""Money is compared as it was meant, whatever binary arithmetic made of it."""

import random
from decimal import Decimal

import pytest

from spanseal import Call
from spanseal.policy.amounts import exact
from spanseal.policy.loader import load_policy
from spanseal.policy.warnings import warnings

from support.plain import denial

REMAINDER = """default: allow
facts:
  - {id: left, tools: [get_order], key: result.id, value: "double(result.paid) - double(result.refunded)"}
limits:
  - {id: left, tools: [refund], per: workspace, by: args.order, sum: args.amount, max: "facts.left[args.order]"}
"""


def policy_with(when):
    return load_policy("policy.yaml", f'rules: [{{id: r, effect: allow, when: "{when}"}}]'.encode())


def test_exactly_what_is_left_can_be_refunded_and_no_more(world):
    bridge = world.bridge(REMAINDER)
    with bridge.run():
        for order in range(40):
            paid = Decimal("101.10") + order * Decimal("0.37")
            denial(bridge, "get_order", {"id": order, "paid": paid, "refunded": 100})
            assert denial(bridge, "refund", order=order, amount=paid - Decimal("99.999999"))
            assert denial(bridge, "refund", order=order, amount=float(paid) - 100 if order % 2 else paid - 100) is None


def test_a_difference_of_amounts_is_exact_at_every_size():
    chance = random.Random(1)
    for _ in range(5000):
        unit = Decimal(10) ** -chance.choice((2, 2, 3))
        paid = chance.randrange(1, 10 ** chance.randint(2, 11))
        left = chance.randrange(min(paid, 10 ** chance.randint(0, 11)))
        first = chance.randint(0, paid - left)
        a, b, c = (float(each * unit) for each in (paid, first, paid - left - first))
        assert exact(a - b - c) == left * unit, (a, b, c)


@pytest.mark.parametrize(
    "typed",
    ["0.1", "1e-9", "3e-15", "3.33333333333333e-7", "100.000001", "0.0009765625", "0.333333333333", "-2.5", "1e300"],
)
def test_a_number_that_was_typed_is_kept(typed):
    assert exact(float(typed)) == Decimal(typed)


@pytest.mark.parametrize(
    ("when", "amount"),
    [
        ("cents(args.a) == 1999", 19.99),
        ("cents(args.a) == -2500", -25),
        ("cents(args.a - 100.0) == 110", 101.1),
        ("cents(args.a, 3) == 1005", 1.005),
        ("cents(args.a, 0) == 500", 500),
        ("cents(args.a, 8) == 1", 1e-8),
    ],
)
def test_cents_are_exact(when, amount):
    assert policy_with(when).decide(Call("t", {"a": amount})).effect == "allow"


@pytest.mark.parametrize("amount", [0.004, 1.005, 1e-9, 1e30, 2**63, "1.00", True, None])
def test_cents_of_anything_else_deny(amount):
    ruling = policy_with("cents(args.a) >= 0").decide(Call("t", {"a": amount}))
    assert (ruling.effect, ruling.rule_id) == ("deny", "r")
    assert ("decimal places" in ruling.reason) == (type(amount) in (int, float))


@pytest.mark.parametrize(
    ("when", "warned"),
    [
        ("args.amount <= args.paid - args.refunded", True),
        ("double(args.amount) + 0.3 < 100.0", True),
        ("args.amount <= facts.left[args.order]", True),
        ("cents(args.amount) <= cents(facts.left[args.order])", False),
        ("cents(args.amount) <= cents(args.paid) - cents(args.refunded)", False),
        ("args.amount > -5 && args.a + '@' + args.b == 'x' && size(args.a) + size(args.b) < 9", False),
        ("now - timestamp(args.at) < duration('1h')", False),
    ],
)
def test_policy_check_points_to_cents(when, warned):
    text = REMAINDER + f'rules: [{{id: r, effect: allow, when: "{when}"}}]'
    assert ["cents(" in each for each in warnings(load_policy("policy.yaml", text.encode()))] == [True] * warned
