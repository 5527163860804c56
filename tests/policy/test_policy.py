"""Loading a policy file, and the verdicts that it gives."""

import itertools

import pytest

from spanseal import Call, PolicyError
from spanseal.policy.loader import load_policy

from support.world import POLICY


def decide(world, text, tool="refund", subject=None, history=(), **args):
    ruling = load_policy(world.policy(text)).decide(Call(tool, args, subject, "support", history))
    return ruling.effect, ruling.rule_id


def test_deny_beats_ask_and_ask_beats_allow_in_any_order(world):
    rules = [
        f"  - {{id: {name}, effect: {name}, when: args.n > {n}}}\n" for n, name in enumerate(["allow", "ask", "deny"])
    ]
    for order in itertools.permutations(rules):
        rulings = [decide(world, "rules:\n" + "".join(order), n=n) for n in range(4)]
        assert rulings == [("deny", "default"), ("allow", "allow"), ("ask", "ask"), ("deny", "deny")]


@pytest.mark.parametrize("default", ["allow", "ask", "deny"])
def test_the_default_decides_when_no_rule_matches(world, default):
    assert decide(world, f"default: {default}\nrules:\n") == (default, "default")


@pytest.mark.parametrize("needs", ["subjects: [user:x]", "when: subject == 'user:x' && false"])
def test_a_rule_that_needs_a_subject_denies_a_call_without_one(world, needs):
    policy = f"default: allow\nrules:\n  - id: r\n    tools: refund\n    effect: deny\n    {needs}\n"
    assert decide(world, policy) == ("deny", "r")
    assert decide(world, policy, subject="user:y") == decide(world, policy, tool="other") == ("allow", "default")


@pytest.mark.parametrize(
    "args", [{"path": "ok\0/../etc"}, {"path": "\ud800"}, {"path\0x": "ok"}, {"path": ["ok\0"]}, {"path": 2**70}]
)
def test_a_value_that_cel_would_misread_is_denied(world, args):
    policy = "rules: [{id: r, effect: allow, when: \"args.path in ['ok', ['ok']] || size(args.path) < 3\"}]"
    assert decide(world, policy, **args) == ("deny", "r")
    assert decide(world, policy, path="ok") == ("allow", "r")


def test_a_condition_that_is_not_true_or_false_is_denied(world):
    assert decide(world, "rules: [{id: r, effect: allow, when: args.flag}]", flag="yes") == ("deny", "r")


RULE = "id: p\nrules:\n  - id: one\n    effect: deny\n"


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (RULE + "    when: tool == \u2018a\u2019\n", 5, "Look for a curly quote"),
        (RULE + "    when: args.währung == 'USD'\n", 5, "needs brackets"),
        (RULE + "    when: result.ok\n", 5, "unknown name `result`."),
        (RULE + "    when: 1 in facts.order\nfacts: [{id: orders, tools: a, key: tool, value: tool}]", 5, "`orders`?"),
        ("facts:\n  - {id: a, tools: a, key: tool, value: facts.a}", 2, "`value`: unknown name `facts`."),
        ("facts:\n" + "  - {id: a, tools: a, key: tool, value: tool}\n" * 2, 3, "the id `a` is already taken."),
        ("limits:\n  - {id: a, per: run, max: 10k}", 2, "`max` is not a number, nor an expression"),
        ("limits:\n  - {id: a, per: run, max: 1, by: customer}", 2, "`by`: unknown name `customer`."),
        ("limits:\n  - {id: a, per: run, max: 1, by: tool, measure: tokens}", 2, "takes no `by`"),
        (RULE + "    toolname: [refund]\n", 5, "unknown key `toolname`. Did you mean `tools`?"),
        (RULE + "    when: arg.amount > 1\n", 5, "unknown name `arg`. Did you mean `args`?"),
        (RULE + "    when: args.a.startswith('x')\n", 5, "Did you mean `startsWith`?"),
        ("rule:\n  - id: x\n", 1, "Did you mean `rules`?"),
        ("rules:\n  - id: x\n    efect: deny\n", 3, "Did you mean `effect`?"),
        ("rules:\n  - id: x\n", 2, "the key `effect` is missing"),
        ("rules:\n  - id: x\n    effect: block\n", 3, "'allow', 'ask' or 'deny'"),
        (RULE + "    when: args.amount >\n", 5, "Syntax error"),
        (RULE + "    when: 1 + 1\n", 5, "type int, not bool"),
        (RULE + "    when: ! (args.a)\n", 5, "leading ! as a tag"),
        (RULE + "    when:\n", 5, "`when`"),
        (RULE + "    tools: [*_order]\n", 5, "needs quotes"),
        (RULE + "    tools: refund, cancel\n", 5, "as a list"),
        (RULE + "    tools: [refund cancel]\n", 5, "no spaces"),
        (RULE + '    tools: ["look up"]\n', 5, "matches a space"),
        (RULE + "    tools: [\u201cget_*\u201d]\n", 5, "curly quotes"),
        (RULE + "    tools: []\n", 5, "at least 1"),
        (RULE + "    effect: allow\n", 5, "appears twice"),
        (RULE + "  - {id: one, effect: allow}\n", 5, "already taken"),
        (RULE + "    reviewers: [x]\n", 3, "effect: ask"),
        (RULE + "\ttools: [x]\n", 5, "not tabs"),
        (RULE + "---\nid: q\n", 6, "second YAML document"),
        ("rules: [{id: a, effect: ask, assurance: verified}]", 1, "`identity`"),
        ("limits: [{id: a, per: run, max: 1, window: soon}]", 1, "such as 90s"),
        ("limits: [{id: a, per: run, max: .nan}]", 1, "`max`"),
        ("limits: [{id: a, per: run, max: 1, measure: cost}]", 1, "`prices`"),
        ("limits: [{id: a, per: run, max: 1, measure: tokens, tools: x}]", 1, "takes no `tools`"),
        ("# nothing\n", 1, "empty"),
        ("- a\n", 1, "key: value"),
        ("a: " + "[" * 100 + "]" * 100, 1, "limit of 32 levels"),
        ("a: &a0 [x, x]\n" + "".join(f"b{n}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), 16, "200,000 values"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else None,
)
def test_a_mistake_stops_the_load_with_its_file_line_and_cause(world, text, line, cause):
    result = world.cli("policy", "check", world.policy(text), locate=False)
    assert result.exit_code == 2
    assert result.stderr.startswith(f"Error: {world.policy(text)}:{line}: ")
    assert cause in result.stderr


def test_a_bridge_with_a_bad_policy_writes_nothing(world):
    with pytest.raises(PolicyError, match=r"policy\.yaml:1: "):
        world.bridge("rule: []")
    assert [path.name for path in world.folder.iterdir()] == ["policy.yaml"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"#" * 1_000_001, "limit of 1,000,000 bytes"), (b"a: 1\nid: \xe9\n", ":2: this is not UTF-8")],
    ids=["large", "latin-1"],
)
def test_an_unreadable_file_is_refused(tmp_path, data, cause):
    (tmp_path / "p.yaml").write_bytes(data)
    with pytest.raises(PolicyError, match=cause):
        load_policy(tmp_path / "p.yaml")


@pytest.mark.parametrize(
    "saved",
    [
        POLICY.encode("utf-8-sig"),
        POLICY.replace("\n", "\r\n").encode(),
        POLICY.replace("\n", "\n\n  \n").encode(),
        POLICY.encode("utf-16"),
        f"---\n{POLICY}...\n".encode(),
    ],
    ids=["bom", "crlf", "blank lines", "utf-16", "markers"],
)
def test_a_policy_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "p.yaml").write_bytes(saved)
    policy = load_policy(tmp_path / "p.yaml")
    effects = [policy.decide(Call("refund", {"amount": amount})).effect for amount in (100, 100.5)]
    assert (policy.id, policy.version, len(policy.rules), effects) == ("support", "3", 4, ["allow", "ask"])


def test_scalars_stay_as_they_were_typed(world):
    text = "version: 1.10\nrules: [{id: 007, tools: [no, on], effect: allow}]"
    assert world.cli_json("policy", "check", world.policy(text), locate=False)["version"] == "1.10"
    assert decide(world, text, tool="no") == ("allow", "007")
