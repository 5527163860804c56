"""`spanseal policy test` and `policy explain`."""

import pytest

from support.world import ROOT

SUPPORT = ROOT / "examples" / "support.yaml"


def run_table(world, text, *flags):
    (world.folder / "table.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return world.cli("policy", "test", SUPPORT, world.folder / "table.yaml", *flags, locate=False)


def test_the_example_table_passes(world):
    result = world.cli("policy", "test", SUPPORT, ROOT / "examples" / "support.tests.yaml", locate=False)
    assert (result.exit_code, result.output) == (0, "7 passed, 0 failed\n")


def test_a_wrong_effect_or_rule_fails_with_its_line(world):
    result = run_table(
        world,
        """tests:
  - {tool: get_order, expect: allow, rule: other}
  - {name: big, tool: refund, args: {amount: 1e2}, subject: u, expect: ask}
  - {tool: get_order, args: {day: 2026-03-01, zip: 01234, n: .nan}, expect: deny}
""",
    )
    assert result.exit_code == 1
    assert "table.yaml:2: get_order: expected allow by other, got allow by look-ups." in result.output
    assert "table.yaml:3: big: expected ask, got allow by small-refund." in result.output
    assert result.output.endswith("1 passed, 2 failed\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tests: []", "at least 1"),
        ("tests:\n- {tool: a, expected: allow}", ":2: unknown key `expected`. Did you mean `expect`?"),
    ],
)
def test_a_table_that_tests_nothing_or_has_a_mistake_is_refused(world, text, cause):
    result = run_table(world, text)
    assert (result.exit_code, cause in result.stderr) == (2, True)


def test_explain_says_what_each_rule_made_of_the_call(world):
    explained = world.cli_json(
        "policy",
        "explain",
        SUPPORT,
        "--tool",
        "refund",
        "--args",
        '{"amount": 250}',
        "--subject",
        "user:alice",
        locate=False,
    )
    assert (explained["effect"], explained["rule_id"]) == ("ask", "large-refund")
    assert {rule["id"]: rule["match"] for rule in explained["rules"]} == {
        "guests": "other subject",
        "large-refund": "matched",
        "look-ups": "other tool",
        "small-refund": "condition false",
        "daily-refunds": "matched",
        "runaway": "matched",
    }
    assert "needs a subject" in world.cli("policy", "explain", SUPPORT, "--tool", "refund", locate=False).output
    assert world.cli("policy", "explain", SUPPORT, "--tool", "refund", "--args", "[1]", locate=False).exit_code == 2
