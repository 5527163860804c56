"""`spanseal policy test` and `policy explain`."""

import json
import re

import pytest

from support.world import ROOT

SUPPORT = ROOT / "examples" / "support.yaml"
PAYMENTS = ROOT / "examples" / "payments.yaml"


def run_table(world, text, *flags, policy=SUPPORT):
    (world.folder / "table.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return world.cli("policy", "test", policy, world.folder / "table.yaml", *flags, locate=False)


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


GIVEN = "given: {subject: u, claims: {roles: [support], tenant: acme}, now: 2026-03-04 10:00}\ntests:\n"
REFUND = "tool: refund, args: {order: 1, amount: 5}, expect: allow"


def test_a_table_can_state_facts_whose_keys_are_numbers_or_text(world):
    order = "{tenant: acme, customer: c, paid: 80}"
    rows = "".join(f"- {{{REFUND}, facts: {{orders: {{{key}: {order}}}}}}}\n" for key in ("1", "'1'"))
    result = run_table(world, GIVEN + rows, policy=PAYMENTS)
    assert "table.yaml:4: refund: expected allow, got deny by look-first." in result.output
    assert result.output.endswith("1 passed, 1 failed\n")


def test_a_test_fails_if_one_of_its_earlier_calls_is_denied(world):
    row = "- {tool: refund, expect: deny, after: [{tool: get_ordr}]}"
    result = run_table(world, GIVEN + row, policy=PAYMENTS)
    assert (result.exit_code, "expected the earlier get_ordr to run, got deny" in result.output) == (1, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"tests:\n- {{{REFUND}}}", ":2: the policy reads `now` for this call."),
        (f"{GIVEN}- {{{REFUND}, now: 4/3/2026}}", ":3: `now`: write a time such as"),
        (f"{GIVEN}- {{{REFUND}, facts: {{order: {{}}}}}}", "no fact `order`. Did you mean `orders`?"),
        (f"{GIVEN}- {{{REFUND}, facts: {{orders: [1]}}}}", "`orders` must be made of `key: value` pairs."),
        (f"{GIVEN}- {{{REFUND}, after: [{{tool: a, results: 1}}]}}", "Did you mean `result`?"),
        (f"{GIVEN}- {{{REFUND}, claims: {{limit: 1,000}}}}", "`000` has no value"),
    ],
)
def test_a_mistake_in_a_tests_setting_is_named(world, text, cause):
    result = run_table(world, text, policy=PAYMENTS)
    assert (result.exit_code, cause in result.stderr) == (2, True), result.output


def test_explain_takes_claims_a_time_and_facts(world):
    def explained(now, facts='{"orders": {"1": {"tenant": "acme", "customer": "c", "paid": 80}}}'):
        call = ["--tool", "refund", "--args", '{"order": 1, "amount": 5}', "--now", now, "--facts", facts]
        claims = ["--claims", '{"roles": ["support"], "tenant": "acme"}']
        return world.cli("policy", "explain", PAYMENTS, *call, *claims, locate=False).output

    assert explained("2026-03-04T07:00").startswith("allow by staff.")
    assert explained("2026-03-04T07:00+01:00").startswith("ask by out-of-hours.")
    assert explained("2026-03-04T07:00", "{}").startswith("deny by look-first.")
    assert "Did you mean `orders`?" in explained("2026-03-04", '{"order": {}}')


TIERS = """rules:
  - {id: over-100, tools: [refund], when: args.amount > 100, effect: ask, reviewers: ["user:dana"]}
  - {id: over-1000, tools: ["ref*"], when: args.amount > 1000, effect: ask, reviewers: ["user:cfo"]}
"""


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (TIERS, "Nobody could approve a call that matches both over-100 and over-1000"),
        (TIERS.replace("user:dana", "staff:*").replace("user:cfo", "board:*"), "Nobody could approve"),
        (TIERS.replace("user:dana", "user:*"), None),
        (TIERS.replace("ref*", "pay"), None),
        (TIERS.replace("1000, effect", "1000, approvals: 1, effect"), None),
        (TIERS.replace("1000, effect", "1000, approvals: 2, effect"), "needs 2 approvals, and names fewer"),
        ("rules: [{id: r, effect: ask, when: \"now.getHours('Europe/Berln') < 8\"}]", "time zone Europe/Berln"),
        ("rules: [{id: r, effect: ask, when: \"now - now > duration('7d')\"}]", "the duration 7d"),
        ("rules: [{id: r, effect: ask, when: \"now > timestamp('2026-01-01') + duration('1h')\"}]", "time 2026-01-01"),
        ("facts: [{id: f, tools: [t], key: tool, value: \"tool.matches('(?=a)')\"}]", "The fact f cannot"),
        ('rules: [{id: r, effect: ask, when: \'tool.matches(r"\\d+") || tool.matches("\\\\w")\'}]', None),
    ],
)
def test_check_warns_of_a_policy_that_loads_and_cannot_work(world, text, warning):
    result = world.cli("policy", "check", world.policy(text), locate=False)
    assert (result.exit_code, result.output.count("Warning")) == (0, bool(warning))
    assert (warning or "is valid") in result.output


def test_several_files_are_checked_and_tested_together(world):
    shop, org, table = (world.folder / name for name in ("shop.yaml", "org.yaml", "table.yaml"))
    shop.write_text("id: shop\ndefault: allow\nlimits: [{id: cap, per: run, max: 5}]")
    org.write_text("id: org\ndefault: ask\nlimits: [{id: cap, per: run, max: 2}]")
    table.write_text(
        "tests: [{tool: t, after: [{tool: t}], expect: ask}, {tool: t, after: [{tool: t}, {tool: t}], expect: deny}]"
    )
    assert world.cli("policy", "check", shop, org, locate=False).output.count("is valid") == 2
    assert world.cli("policy", "test", shop, org, table, locate=False).output == "2 passed, 0 failed\n"
    clash = world.cli("policy", "check", shop, shop, locate=False)
    assert (clash.exit_code, "Two of the policy files" in clash.output) == (2, True)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (
            "rules: [{id: big, effect: deny, when: args.amuont > 5}]",
            "`amuont`, which no test gives. Did you mean `amount`?",
        ),
        ("rules: [{id: big, effect: deny, when: \"args.amount > 5 && args['curency'] == 'USD'\"}]", "`curency`"),
        ("rules: [{id: big, effect: allow, when: claims.role == 'boss'}]", "Did you mean `roles`?"),
        ("rules: [{id: big, effect: deny, when: args.currency > 5}]", "could be evaluated in no test"),
        ("limits: [{id: big, per: run, sum: args.amont, max: 5}]", "Did you mean `amount`?"),
    ],
)
@pytest.mark.parametrize("named", ["", ", rule: big"])
def test_a_denial_that_comes_from_a_typo_fails_its_test(world, part, cause, named):
    table = f"tests: [{{tool: t, args: {{amount: 9, currency: USD}}, claims: {{roles: []}}, expect: deny{named}}}]"
    policy = world.policy(f"default: allow\n{part}")
    result = run_table(world, table, policy=policy)
    assert (result.exit_code, cause in result.output) == (1, True), result.output
    assert cause in json.loads(run_table(world, table, "--json", policy=policy).output)["failures"][0]["cause"]


def test_a_table_can_show_that_a_sound_rule_denies_bad_input(world):
    policy = world.policy("""default: allow
facts: [{id: paid, tools: [get], key: args.order, value: result}]
rule_sets: [{use: destructive-commands, tools: [sh]}]
rules:
  - {id: big, tools: [t], when: args.amount > 5, effect: deny}
  - {id: more, tools: [refund], when: "args.amount > facts.paid[args.order]", effect: deny}
""")
    table = """tests:
  - {tool: t, args: {amount: 1}, expect: allow}
  - {tool: t, expect: deny, rule: big}
  - {tool: t, args: {amount: "500"}, expect: deny}
  - {tool: refund, args: {amount: 1, order: A-1}, expect: deny}
  - {tool: sh, args: {command: "echo 'open"}, expect: deny}
"""
    assert run_table(world, table, policy=policy).output == "5 passed, 0 failed\n"


def test_explain_gives_the_cause_of_a_failed_condition(world):
    policy = world.policy("rules: [{id: big, when: args.amount > 5, effect: deny}]")
    for name, failed in (("amount", False), ("amuont", True)):
        told = world.cli("policy", "explain", policy, "--tool", "t", "--args", f'{{"{name}": 9}}', locate=False).output
        assert bool(re.search("big failed: .*amount", told)) == failed
