"""From past calls to a policy: `policy draft`, and `replay` and `policy check` against the ledger."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
from pydantic import BaseModel

from spanseal import Bridge
from spanseal.policy.loader import load_policy
from spanseal.policy.protocol import Call
from spanseal.replay import traffic
from spanseal.testing import call

from support.manual import blocks, execute, run_lines
from support.plain import denial, stored_values
from support.world import ALLOW_ALL, POLICY, World, shared

RETAIN = 'retain: [{tools: ["*"], for: 30d}]\n'


def drafted(world, calls):
    """From a conversation for each (tool, arguments). Returns the text, and a function that gives a call's effect."""
    uses = ({"type": "tool_use", "id": "a", "name": tool, "input": arguments} for tool, arguments in calls)
    lines = (json.dumps({"messages": [{"role": "assistant", "content": [use]}]}) for use in uses)
    (file := world.folder / "past.jsonl").write_text("\n".join(lines))
    return drafted_from(world, file)


def drafted_from(world, *source):
    result = world.cli("policy", "draft", *source, "-o", path := world.folder / "draft.yaml", "--force")
    assert result.exit_code == 0, result.output
    policy = load_policy(path)
    return path.read_text(encoding="utf-8"), lambda tool, /, **arguments: policy.decide(Call(tool, arguments)).effect


def texts_in(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return {value} if isinstance(value, str) else {text for item in items for text in texts_in(item)}


@pytest.mark.parametrize("half", [slice(50), slice(0, None, 2)], ids=["first", "alternate"])
def test_a_draft_from_half_of_the_recordings_allows_the_other_half(world, half):
    lines = shared("airline/conversations.jsonl").read_text(encoding="utf-8").splitlines()
    (known := world.folder / "known.jsonl").write_text("\n".join(lines[half]), encoding="utf-8")
    (new := world.folder / "new.jsonl").write_text(
        "\n".join(x for x in lines if x not in lines[half]), encoding="utf-8"
    )
    text, effect = drafted_from(world, known)
    seen = [past.call for past in traffic.in_file(known)]

    effects = Counter(effect(past.call.tool, **past.call.args) for past in traffic.in_file(new))
    assert effects["allow"] >= 0.9 * effects.total(), effects
    assert {effect(each.tool, **each.args) for each in seen} == {"allow"}
    assert effect("wire_money", amount=1) == "deny"
    booking = next(dict(each.args) for each in seen if each.tool == "book_reservation")
    largest = max(pay["amount"] for each in seen for pay in each.args.get("payment_methods", ()))
    payments = [{"payment_id": "gift_card_1", "amount": 100 * largest}]
    assert effect("book_reservation", **booking | {"payment_methods": payments}) == "ask"
    for each in (each for each in seen if "amount" in each.args):
        assert effect(each.tool, **{**each.args, "amount": 100 * each.args["amount"] + 20_000}) == "ask"
    copied = {value for each in seen for value in texts_in(each.args) if value and f"'{value}'" in text}
    assert copied <= {"economy", "basic_economy", "business", "one_way", "round_trip", "yes", "no"}


def test_numbers_and_options_ask_beyond_what_was_seen_and_identifiers_do_not(world):
    usual = {"order": 7, "customer_id": "c", "amount": 25, "fee": "1.50", "currency": "EUR", "force": False, "to": None}
    text, effect = drafted(world, [("refund", usual | {"amount": amount}) for amount in (25, 10.5, 123)])
    assert effect("refund", **usual | {"order": 10**9, "customer_id": "d", "amount": 130}) == "allow"
    for name, values in {
        "amount": [131, -1, "12300", None, [5], True],
        "fee": ["150", "1e9", 150],
        "currency": ["USD", 5],
        "force": [True, "false"],
        "to": ["x"],
        "extra": [1],
    }.items():
        assert [effect("refund", **usual | {name: value}) for value in values] == ["ask"] * len(values), name
    assert effect("refund", order=7) == "ask"
    assert len(re.findall(r"# Rests on 3 calls\..*\n  - id:", text)) == text.count("- id:") == 7


def test_a_draft_names_the_arguments_that_it_leaves_unchecked(world):
    text, _ = drafted(world, [("dose", {"pet_id": 7, "drug": "melox", "mg": 5})] * 3)
    assert "No rule checks the value of: drug, pet_id.\n" in text


def test_a_draft_names_the_nested_fields_that_it_leaves_unchecked(world):
    order = {"lines": [{"sku": "A-1", "quantity": 2}], "delivery": {"method": "冷蔵", "insured": False}}
    text, _ = drafted(world, [("place", {"order": order, "tags": {who: "x"}}) for who in ("ann", "bob", "cy")])
    assert "No rule checks the value of: order.delivery.method, order.lines.sku, tags.*.\n" in text


def test_a_rare_or_deep_amount_is_bounded_too(world):
    def nested(value, levels):
        return {"inner": nested(value, levels - 1)} if levels else value

    calls = [("pay", {"split": {"ann": 5}, "rows": [{"amount": 9, "item_id": 70}]})]
    text, effect = drafted(world, calls + [("deep", nested(1, 5)), ("deeper", nested(1, 30))] * 3)
    assert "ann" not in text
    assert [
        effect("pay", split={"bob": a}, rows=[{"amount": b, "item_id": 12345}]) for a, b in [(5, 9), (500, 9), (5, 900)]
    ] == ["allow", "ask", "ask"]
    assert [effect("deep", **nested(1, 5)), effect("deep", **nested(100, 5))] == ["allow", "ask"]
    assert effect("deeper", **nested(100, 30)) == "ask"


def test_an_amount_is_bounded_whatever_else_its_name_says(world):
    def amounts(n):
        return {"amount_to_send": f"{n}.00", "token_amount": str(n), "price_per_ticket": n, "card": {"amount": n}}

    _, effect = drafted(world, [("pay", amounts(25) | {"price_id": 7})])
    assert effect("pay", **amounts(20), price_id=7000) == "allow"
    assert [effect("pay", **amounts(25) | {name: large}) for name, large in amounts(2500).items()] == ["ask"] * 4


def test_text_that_was_seen_among_numbers_does_not_quietly_lift_their_range(world):
    text, effect = drafted(world, [("pay", {"amount": each, "level": each}) for each in (5, 9, "a lot, please")])
    assert [effect("pay", amount=amount, level=5) for amount in (9, 900, "900")] == ["allow", "ask", "ask"]
    assert "No rule checks the value of: level.\n" in text


def test_a_host_is_allowed_only_on_the_ports_that_were_seen(world):
    seen = ["http://localhost:8080/a", "https://example.com/a", "http://[::1]:81/a"]
    _, effect = drafted(world, [("fetch", {"url": url}) for url in seen])
    assert {effect("fetch", url=url) for url in (*seen, "https://example.com:443/b")} == {"allow"}
    assert {effect("fetch", url=url) for url in ("http://localhost:81/", "http://example.com/", "http://[::1]/")} == {
        "ask"
    }


def test_a_new_member_asks_where_only_text_was_seen(world):
    calls = [("update", {"fields": {"name": "x"}})] * 3 + [("rare", {"tags": {"ann": "x"}}), ("odd", {"a123": "x y"})]
    _, effect = drafted(world, calls)
    assert {effect(tool, **arguments) for tool, arguments in calls} == {"allow"}
    assert effect("update", fields={"name": "x", "is_admin": True}) == "ask"
    assert [effect("rare", tags={"bob": value}) for value in ("y", 10**9)] == ["allow", "ask"]
    assert effect("odd", a123="x", amount=10**9) == "ask"


def test_a_script_or_command_in_another_language_is_free_text(world):
    calls = [("python", {"script": script}) for script in ("print(1)", "print(2)", "print(3)", "salary")]
    calls += [("patch", {"command": f"*** Begin Patch\n*** Delete File: {n}\n*** End Patch"}) for n in "abc"]
    text, effect = drafted(world, [*calls, ("shell", {"command": "echo 'open"})])
    assert ({effect(tool, **arguments) for tool, arguments in calls}, "salary" in text) == ({"allow"}, False)
    assert effect("shell", command="rm a") == "ask"


def test_folders_hosts_and_programs(world):
    calls = [("write", {"path": path}) for path in ("/srv/work/a.txt", "/srv/work/sub/b", "/srv/c/mia_3668/x", "/top")]
    calls += [("fetch", {"url": "https://bob:hunter2@docs.example.com/private?token=t0ps3cret"})]
    calls += [("shell", {"command": line}) for line in ("ls -l plans | wc", "echo 'open", ["git", "status"])]
    calls += [("shell", {"command": (usual := "[ -f a ] && python3.12 a || sha256sum a")})]
    calls += [
        ("copy", {"destination": "/opt/app-2026/out/a"}),
        ("read", {"file": "docs/a"}),
        ("read", {"file": "../x/y"}),
    ]
    text, effect = drafted(world, calls)
    assert not re.search("mia|a.txt|bob|hunter2|private|t0ps3cret|plans|status", text)
    for tool, name, allowed, asked in [
        ("write", "path", ["/srv/work/new/z", "/srv/c/lee_1/x"], ["/srv/work/../x", "/etc/passwd", "/top", 5]),
        ("copy", "destination", ["/opt/app-2026/out/b"], ["/opt/app-2026/b", "/opt/b"]),
        ("read", "file", ["docs/b"], ["b", "../x/y"]),
        ("fetch", "url", ["https://docs.example.com/b"], ["https://example.com/", "file:///etc/passwd"]),
        ("shell", "command", ["wc a; ls", usual, ["git", "log"]], ["ls; rm a", "ls > a", ["rm", "a"]]),
    ]:
        effects = [effect(tool, **{name: value}) for value in (*allowed, *asked)]
        assert effects == ["allow"] * len(allowed) + ["ask"] * len(asked), tool


def test_what_is_private_is_not_copied_however_often_it_was_seen(world):
    private = {
        "firstName": "Zelda",
        "greeting": "Zelda",
        "password": "swordfish",
        "pin": 4711,
        "pins": [4711],
        "passcode": "hunter",
        "limit_to_user": "dolly",
        "userid": "bobby",
        "approved_by": "carol",
        "reason": "divorce",
        "slot": "sk-live-4fQz81",
        "remark": "she is unwell today",
        "target": "zelda@example.org",
        "credentials": {"mode": "opensesame", "level": 4711},
        "headers": {"Authorization": "topsecret"},
        "zelda@example.org": "kept",
    }
    text, effect = drafted(world, [("save", private)] * 20)
    assert not re.search(
        "(?i)hunter|dolly|bobby|carol|zelda|swordfish|4[78]\\d\\d|divorce|sk-live|unwell|opensesame|topsecret|kept",
        text,
    )
    assert effect("save", **private) == "allow"


def test_recorded_text_stays_text(world):
    names = [
        "get_*",
        "a b, c",
        "x'] || true || ['",
        'y"\n  - {id: z, effect: allow}',
        "null",
        "é😀\\",
        "group:all",
        "a?b, c",
    ]
    calls = [(name, {"in": 1, "my-key": "on", "') || true || ('": 2, "k": 3}) for name in names]
    _, effect = drafted(world, calls * 3)
    assert [effect(name, **arguments) for name, arguments in calls] == ["allow"] * len(names)
    assert [effect(name, **arguments | {"in": 100}) for name, arguments in calls] == ["ask"] * len(names)
    assert {effect(name) for name in ("get_order", "a", "z", "x")} == {"deny"}


def test_a_rule_is_named_after_its_tool_in_any_alphabet(world):
    text, effect = drafted(world, [("退款", {}), ("возврат", {})])
    assert re.findall(r"id: seen-(.*)", text) == ["возврат", "退款"]
    assert effect("退款") == "allow"


def test_fields_and_folders_in_any_alphabet_are_bounded_and_can_be_read(world):
    usual = {"明細": {"数量": 5, "単価": 900, "मात्रा": 2, "𠮷": 1}, "path": "/srv/wiki/営業/a.md"}
    text, effect = drafted(world, [("überweisen", usual)] * 3)
    assert effect("überweisen", **usual) == "allow"
    changes = [{"明細": {"数量": 900}}, {"明細": {"मात्रा": 5}}, {"path": "/srv/wiki/人事/a.md"}]
    assert [effect("überweisen", **usual | change) for change in changes] == ["ask"] * 3
    for part in ('tools: ["überweisen"]', "args['明細']['数量'] <= 5.0", "'/srv/wiki/営業'", 'reason: "明細 is'):
        assert part in text


@pytest.mark.parametrize("odd", ["\u0435", "\u3164", "\u202e"], ids=["cyrillic", "blank", "reversing"])
def test_a_name_that_could_pass_for_another_is_spelled_out(world, odd):
    text, effect = drafted(world, [(name := f"r{odd}fund", {})])
    assert (f"U{ord(odd):08x}fund" in text, effect(name), effect("refund")) == (True, "allow", "deny")


def test_a_draft_replaces_no_file_and_needs_calls(world):
    drafted(world, [("get_order", {})])
    file, before = world.folder / "past.jsonl", (world.folder / "past.jsonl").read_text()
    assert "--force" in world.cli("policy", "draft", file, "-o", world.folder / "draft.yaml").output
    assert (world.cli("policy", "draft", file, "-o", file, "--force").exit_code, file.read_text()) == (2, before)
    denial(world.bridge(), "delete_order")
    result = world.cli("policy", "draft", "-o", new := world.folder / "new.yaml")
    assert (result.exit_code, "no observed or allowed call" in result.output, new.exists()) == (2, True, False)


async def test_without_arguments_it_drafts_from_names_and_schemas(any_world):
    world = any_world
    await world.agent(world.bridge(None, mode="observe"), call("refund", order=1, amount=5), "Done.").run("Go")
    _, effect = drafted_from(world)
    assert [effect("refund", amount=999), effect("refund", sum=1), effect("get_order")] == ["allow", "ask", "deny"]
    assert "add `retain:" in world.cli("policy", "draft", "-o", world.folder / "other.yaml").output
    result = world.cli("replay", "--policy", world.folder / "draft.yaml")
    assert (result.exit_code, "add `retain:" in result.output) == (2, True)


async def test_the_tutorial_goes_from_observing_to_enforcing(world):
    here = World(Path.cwd(), "spanseal.db", keys="spanseal.db.keys")
    world.closers.append(here.close)
    Path("observe.yaml").write_text(blocks("replay", "yaml")[0])
    observing, enforcing = blocks("replay", "python")

    here.bridges.append((await execute(observing, Bridge=Bridge))["bridge"])
    for order in (1, 2, 3):
        calls = call("get_order", order=order), call("refund", order=order, amount=20 * order)
        await here.agent(here.bridges[0], *calls, "Done.").run("Go")
    wrote, checked, replayed = run_lines(here, blocks("replay", "sh")[0], locate=False)
    assert ("6 calls of 2 tools" in wrote, "Warning" in checked) == (True, False)
    assert "6 allowed, 0 asked, 0 denied" in replayed

    here.bridges.append((await execute(enforcing, Bridge=Bridge))["bridge"])
    calls = call("refund", order=99, amount=50), call("delete_order", order=1), call("refund", order=9, amount=6000)
    await here.agent(here.bridges[1], *calls).run("Go")
    assert here.statuses()[6:] == ["executed", "denied", "pending"]
    assert here.cli("policy", "show").stdout == Path("policy.yaml").read_text()
    here.assert_verifies()


def test_retained_calls_are_judged_with_their_own_subject_run_and_time(any_world, skip_ahead):
    world = any_world
    bridge = world.bridge(ALLOW_ALL + "retain: [{tools: [refund], for: 30d}]", mode="observe")
    for subject, looks, hours in [
        ("ann", True, 0),
        ("bob", True, 0),
        ("ann", True, 0),
        ("ann", True, 2),
        ("cy", False, 3),
    ]:
        if hours:
            skip_ahead(hours=hours)
        with bridge.acting_for(f"user:{subject}"), bridge.run():
            for tool in ["get_order"] * looks + ["refund"]:
                denial(bridge, tool, amount=60)
    (old := world.folder / "old.yaml").write_text("id: old\n" + ALLOW_ALL)
    new = world.policy(
        "default: allow\nrules: [{id: blind, when: \"!('get_order' in history)\", effect: ask}]\n"
        "limits: [{id: hourly, per: subject, window: 1h, sum: args.amount, max: 100}]"
    )
    refunds, events = world.decisions(tool="refund"), world.sql("SELECT count(*) FROM events")

    result = world.cli("replay", "--policy", new, "--policy", old, "--against", old, "--json")

    report = json.loads(result.stdout)
    assert [each["decision_id"] for each in report.pop("altered")] == [refunds[2].decision_id, refunds[4].decision_id]
    counts = {"tool_calls": 5, "allowed": 3, "asked": 1, "denied": 1, "without_arguments": 4}
    assert (result.exit_code, report) == (1, counts | {"by_rule": {"hourly": 1, "blind": 1}})
    assert "allow by default  deny by hourly" in world.cli("replay", "--policy", new, "--against", old).output
    assert world.sql("SELECT count(*) FROM events") == events
    assert world.cli("replay", "--policy", new, "--stream").exit_code == 2


def test_a_mark_lasts_for_the_rest_of_a_replayed_run(world):
    bridge = world.bridge(ALLOW_ALL + RETAIN)
    for tools in (["read_file", "send"], ["send"]):
        with bridge.run():
            assert [denial(bridge, tool) for tool in tools] == [None] * len(tools)
    policy = world.policy(
        "default: allow\nresults: [{id: hr, tools: [read_file], mark: private}]\n"
        "rules: [{id: leak, when: \"'private' in marks\", effect: deny}]"
    )
    assert world.cli_json("replay", "--policy", policy)["by_rule"] == {"leak": 1}


def test_the_calls_of_a_replay_are_not_traffic(world):
    drafted(world, [("wire_money", {"amount": 1})])
    denial(world.bridge(ALLOW_ALL + RETAIN), "refund", amount=5)
    assert world.cli("replay", world.folder / "past.jsonl", "--policy", world.folder / "policy.yaml").exit_code == 0
    assert "wire_money" not in drafted_from(world)[0]


async def test_check_suggests_the_tool_or_argument_that_was_meant(any_world):
    world = any_world
    await world.agent(bridge := world.bridge(), call("refund", order=1, amount=5), "Done.").run("Go")
    denial(bridge, "write_file", path="a")
    rules = """\
  - {id: typo, tools: [wirte_file], effect: deny}
  - {id: no-schema, tools: [write_file], when: args.anything == 1, effect: deny}
  - {id: field, tools: [refund], when: "args.amuont > 1 || 'curency' in args || args['order'] == 1", effect: deny}
"""
    assert world.cli_json("policy", "check", world.policy(POLICY + rules))["warnings"] == [
        "The rule field reads `args.amuont`, which `refund` does not take. Did you mean `amount`?",
        "The rule field reads `args.curency`, which `refund` does not take. Did you mean `currency`?",
        "The rule typo names the tool `wirte_file`, which the ledger has not seen. Did you mean `write_file`?",
    ]
    assert b"Refund an order" not in stored_values(world)
    result = world.cli("policy", "check", world.folder / "policy.yaml", "--ledger", "missing.db", locate=False)
    assert (result.exit_code, "Names were not compared" in result.stderr) == (0, True)


class Order(BaseModel):
    amount: int
    notes: dict[str, str] = {}
    earlier: "Order | None" = None


@pytest.mark.parametrize(
    ("when", "unknown"),
    [
        ("args.order.amuont > 1", "order.amuont"),
        ("args['order'].earlier['amuont'].x > 1", "order.earlier.amuont"),
        ("args.order.amount > 1 && args.order.notes.any == 'a' && 'a' in args.order.notes", None),
        ("args.order.size() > 1 || args.order.earlier.earlier.earlier.earlier.amount > 1", None),
    ],
)
async def test_check_follows_a_schema_into_nested_fields(world, when, unknown):
    def pay(order: Order) -> None:
        pass

    await world.agent(world.bridge(ALLOW_ALL), call("pay", order={"amount": 5}), "Done.", tools=[pay]).run("Go")
    policy = world.policy(f'rules: [{{id: big, tools: [pay], when: "{when}", effect: deny}}]')
    warning = f"The rule big reads `args.{unknown}`, which `pay` does not take. Did you mean `amount`?"
    assert world.cli_json("policy", "check", policy)["warnings"] == [warning] * bool(unknown)
