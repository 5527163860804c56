import csv
import io
import json
import re
from contextlib import suppress

import pytest

from spanseal import Denied
from spanseal.audit.reports import calls as report
from spanseal.audit.reports.sheets import cell
from spanseal.audit.verifying import follower
from spanseal.evidence.extracts import DISCLOSURES, EVENTS
from spanseal.testing import call

from support import outsiders
from support.books import FEBRUARY, RETAINING
from support.browser import phones
from support.paused import Paused
from support.world import ALLOW_ALL, POLICY

KEEP_ALL = ALLOW_ALL + "retain:\n  - {tools: ['*'], for: 400d}\n"


def rows(result):
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def sheet(result):
    assert result.stdout_bytes.startswith("\ufeff".encode()), result.output
    return list(csv.DictReader(io.StringIO(result.stdout_bytes.decode("utf-8-sig"), newline="")))


async def test_a_row_says_who_allowed_and_approved_a_call_and_what_came_of_it(any_world, run):
    paused = Paused(any_world, run)
    await paused.start(policy=RETAINING)
    await paused.approve()
    await paused.resume()
    await paused.resume()  # The same session again.
    paused.bridge.record_outcome(paused.id, {"status": "paid"}, observer="bank")
    assert any_world.cli("export", "--since", "1h", "--disclose", "-o", "all.zip").exit_code == 0
    (row,) = sheet(any_world.cli("report", "all.zip", "--csv"))
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", row.pop("time"))
    assert row.pop("started")
    assert row.pop("trace_id").lstrip("'") == any_world.decisions()[0].trace_id
    assert row == {
        "decision_id": paused.id,
        "workspace": "default",
        "agent": "support",
        "subject": "user:alice",
        "tool": "refund",
        "verdict": "ask",
        "rule": "large-refund",
        "policy": "support",
        "policy_version": "3",
        "reviewers": "user:dana",
        "assurance": "asserted",
        "status": "executed",
        "outcome": '{"status": "paid"}',
        "times_started": "1",
        "would_have": "",
        "incidents": paused.incidents()[0],
        "warnings": "",
        "witnessed": "",
        "exceptions": "refused",
        "state": "executed",
        "halt": "",
        "erased": "FALSE",
        "approved_by": "user:dana",
        "disclosed": "TRUE",
        "args.amount": "250",
        "args.currency": "USD",
        "args.order": "7",
    }
    assert rows(any_world.cli("report", "--json", "--disclose")) == rows(any_world.cli("report", "all.zip", "--json"))
    assert rows(any_world.cli("report", "--json"))[0]["args"] is None


async def test_everyone_who_approved_is_named(world, run):
    paused = Paused(world, run)
    await paused.start(policy=POLICY.replace('reviewers: ["user:dana"]', "approvals: 2"))
    for reviewer in ("user:dana", "user:erik"):
        await paused.approve(reviewer=reviewer)
    (row,) = rows(world.cli("report", "--json"))
    assert (row["reviewers"], row["assurance"]) == (["user:dana", "user:erik"], ["asserted"] * 2)
    assert (row["status"], row["exceptions"]) == ("pending", [])


async def test_an_approval_is_expired_once_its_time_was_up_at_the_extracts_end(books, run):
    books.on("2030-02-27")
    await Paused(books.world, run).start()
    books.on("2030-03-15")
    assert rows(books.audit("report", books.extract(*FEBRUARY), "--json"))[0]["status"] == "pending"
    assert rows(books.world.cli("report", "--json"))[0]["status"] == "expired"


def test_a_report_lists_the_calls_of_the_period_with_their_status_at_its_end(books, monkeypatch):
    monkeypatch.setattr(follower, "BATCH_EVENTS", 2)
    carried = books.open().declare("human_approval_required")
    ids = books.months()
    books.on("2030-03-20")
    books.bridge.record_human_review(carried, reviewer="user:dana", approved=True)
    assert books.use(carried)

    def listed(*arguments):
        return [(row["decision_id"], row["status"]) for row in rows(books.audit("report", *arguments, "--json"))]

    assert listed(books.extract(*FEBRUARY)) == [(ids[2][0], "executed"), (ids[2][1], "denied")]
    assert listed(books.extract("--until", "2030-02-01"))[0] == (carried, "pending")
    assert listed(march := books.extract("--since", "2030-03-01"), "--tool", "ref*") == [
        (carried, "executed"),
        (ids[3][0], "executed"),
    ]
    assert listed(march, "--since", "2030-03-15") == [(carried, "executed")]
    assert "its start may be missing" in books.audit("report", march, "--json", "--since", "2030-01-01").stderr


@pytest.mark.parametrize("period", [("--since", "2030-03-05"), ("--until", "2030-02-01")])
def test_a_period_outside_the_extracts_does_not_pass_for_one_without_calls(books, period):
    books.open().months()
    result = books.audit("report", books.extract(*FEBRUARY), "--html", *period)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "from 2030-02-01 00:00:00 UTC until 2030-03-01 00:00:00 UTC" in result.stderr


def test_a_decision_that_ran_twice_is_one_row_that_says_so(books):
    twice = books.open(RETAINING).declare(max_tool_calls=2)
    assert [books.use(twice), books.use(twice)] == [True, True]
    (row,) = sheet(books.world.cli("report", "--csv", "--disclose"))
    assert (row["status"], row["times_started"], row["args.amount"]) == ("executed", "2", "25")


def test_replays_are_kept_apart_and_a_report_can_be_held_to_a_workspace(books):
    books.open().call()
    for workspace in ("acme", "replay-0123abcd"):
        books.call(bridge=books.world.bridge(workspace_id=workspace))
    result = books.world.cli("report", "--json")
    assert [row["workspace"] for row in rows(result)] == ["default", "acme"]
    assert "1 call of a replay" in result.stderr
    for workspace in ("acme", "replay-0123abcd"):
        assert [row["workspace"] for row in rows(books.world.cli("report", "--json", "--workspace", workspace))] == [
            workspace
        ]


def test_nothing_is_written_unless_every_event_and_value_holds(books):
    books.open(RETAINING).months()
    extract = books.extract("--since", "2030-01-01", "--disclose")
    for name, old, new in ((EVENTS, b"user:alice", b"user:carol"), (DISCLOSURES, b"31.5", b"3.15")):
        changed = books.changed(extract, lambda files, n=name, o=old, w=new: files.update({n: files[n].replace(o, w)}))
        assert books.audit("report", changed, "-o", "calls.csv").exit_code == 1
        result = books.audit("report", changed, "--csv")
        assert (result.exit_code, result.stdout) == (1, "")
    assert books.world.cli("report", extract, "-o", "calls.csv", locate=False).exit_code == 2
    books.world.sql("UPDATE decisions SET tool = 'get_order' WHERE tool = 'refund'")
    assert books.world.cli("report", "-o", "calls.csv").exit_code == 1
    assert list(books.world.folder.parent.glob("calls.csv*")) == []


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ((), "Choose one of"),
        (("--csv", "--html"), "Choose one of"),
        (("-o", "calls.txt"), "-o calls.csv"),
        (("--csv", "-o", "calls.xlsx"), "End the name in .csv"),
        (("-o", "calls.PDF"), "print it to PDF"),
    ],
)
def test_the_format_must_be_clear(books, options, step):
    result = books.open().world.cli("report", *options)
    assert (result.exit_code, step in result.output) == (2, True)


def test_a_page_that_leaves_calls_out_says_so_above_its_totals(books):
    books.open().months()

    def top(*options):
        return books.world.cli("report", "--html", *options).stdout.partition("All calls")[0]

    said = top("--tool", "refund", "--tool", "<b>", "--workspace", "default")
    assert "Only calls of the tool refund or &lt;b&gt; in the workspace default are listed and counted." in said
    assert "Only calls" not in top()


def test_a_mistyped_name_does_not_pass_for_a_period_without_such_calls(books):
    books.open(RETAINING).months()
    books.call("get_order", bridge=books.world.bridge(workspace_id="acme"))

    def warnings(*options):
        result = books.world.cli("report", "--html", *options)
        assert "No call of" not in result.stdout
        return re.findall("Warning: No call of the period is (.*)", result.stderr)

    assert warnings("--tool", "ref*", "--workspace", "default") == []
    assert warnings("--tool", "Refund", "--tool", "delete_order", *FEBRUARY) == [
        'of the tool "Refund". There are calls of: delete_order, refund.'
    ]
    assert warnings("--tool", "refund", "--workspace", "acme") == [
        'of the tool "refund". There are calls of: get_order.'
    ]
    assert warnings("--tool", "refund", "--workspace", "acne") == [
        'in the workspace "acne". There are calls in: acme, default.'
    ]
    said = books.world.cli("export", *FEBRUARY, "--disclose", "--tool", "Refund", "-o", "out.zip").output
    assert "calls of the tool Refund are kept. Check the spelling." in said


@pytest.mark.parametrize(
    "text", ["=1+1", "+1", "-2+3", "@SUM(A1)", " =1", "\u3000=1", "\t=1", "a\r=1", "a;=1", 'a;"=1', "\uff1d1"]
)
def test_no_cell_can_become_a_formula(books, text):
    books.open(KEEP_ALL).call(text.strip(), subject=text.strip(), **{text: text})
    result = books.world.cli("report", "--csv", "--disclose")
    assert len(sheet(result)) == 1
    for separator in ",;\t":
        cells = [each for line in csv.reader(io.StringIO(result.stdout), delimiter=separator) for each in line]
        assert [each for each in cells if re.match(r"\s*[-=+@\uff1d]", each)] == []


@pytest.mark.parametrize("form", ["--csv", "--html"])
def test_the_spaces_and_joiners_of_other_scripts_stay_as_they_were_written(books, form):
    names = ["山田\u3000太郎", "1\u202f200\xa0€", "علی\u200cرضا"]
    books.open(KEEP_ALL).call(subject=names[0], price=names[1], payee=names[2], odd="a\u200cb\u202e\n")
    written = books.world.cli("report", form, "--disclose").stdout
    assert [text for text in (*names, r"a\u200cb\u202e\n") if text not in written] == []


def test_numbers_stay_numbers_and_ids_keep_their_digits():
    assert [cell(value) for value in (-5, 10.5, "Müller", "3", None)] == ["-5", "10.5", "Müller", "3", ""]
    for value in ("007", "4111111111111111", 4111111111111111, "12e4", "1-2"):
        assert cell(value) == f"'{value}"
    assert len(cell("x" * 100_000)) < 32_767


def test_an_amount_given_as_text_counts_in_a_sum_whatever_its_sign():
    assert [cell(value) for value in ("12.50", "-12.50", "-3", "-0.5")] == ["12.50", "-12.50", "-3", "-0.5"]
    for value in ("-007", "-4111111111111111", "-1-1", "-1e3", "-"):
        assert cell(value) == f"'{value}"


def test_arguments_past_the_limit_of_columns_share_one(books, monkeypatch):
    monkeypatch.setattr(report, "MAX_ARGUMENT_COLUMNS", 1)
    books.open(KEEP_ALL).call(a=[1, None], b=2**70, c="\ud800")
    (row,) = sheet(books.world.cli("report", "--csv", "--disclose"))
    assert (row["args.a"], json.loads(row["other_args"])) == ("[1, null]", {"b": 2**70, "c": "\ud800"})


def test_a_file_with_values_in_the_clear_is_for_its_owner_only(books):
    decision_id = books.open(RETAINING).call(order=1, amount=10)
    plain, disclosing = books.extract("--since", "2030-01-01"), books.extract("--since", "2030-01-01", "--disclose")

    def mode_after(*command):
        (path := books.file(".csv")).touch()
        path.chmod(0o644)
        assert books.world.cli(*command, "-o", path, "--force").exit_code == 0
        return path.stat().st_mode & 0o777

    assert mode_after("report", "--disclose") == mode_after("report", disclosing) == 0o600
    assert mode_after("disclose", decision_id, "arguments", "--value", '{"order": 1, "amount": 10}') == 0o600
    assert mode_after("report") == mode_after("report", plain) == 0o644


def test_calls_after_the_last_cosigned_head_are_unwitnessed(world):
    def look_up():
        with bridge.authorize("get_order"):
            pass

    with outsiders.witnesses("ash") as witnesses:
        policy, bridge = outsiders.enrolled(world, witnesses), world.bridge()
        look_up()
        assert world.cli("checkpoint", "--witnesses", policy).exit_code == 0
    assert world.cli("export", "--since", "1h", "-o", "first.zip").exit_code == 0
    look_up()
    assert world.cli("export", "--since", "1h", "-o", "both.zip").exit_code == 0
    assert [world.cli("verify", name, "--witnesses", policy).exit_code for name in ("first.zip", "both.zip")] == [0, 1]
    for source in (["both.zip"], []):
        listed = rows(world.cli("report", *source, "--json", "--witnesses", policy))
        assert [(row["witnessed"], row["exceptions"]) for row in listed] == [(True, []), (False, ["unwitnessed"])]


def test_a_report_fails_if_its_witnesses_have_seen_none_of_the_events(world):
    with outsiders.witnesses("ash") as witnesses:
        policy = outsiders.enrolled(world, witnesses)
    with world.bridge().authorize("get_order"):
        pass
    assert world.cli("export", "--since", "1h", "-o", "all.zip").exit_code == 0
    for source in (["all.zip"], []):
        result = world.cli("report", *source, "--witnesses", policy, "-o", output := world.folder / "calls.csv")
        assert (result.exit_code, "Not yet witnessed" in result.output, output.exists()) == (1, True, False)


async def test_the_page_is_one_file_with_the_exceptions_first_and_text_stays_text(books):
    markup = "<img src=x onerror=alert(1)>"
    books.open(RETAINING).months()
    books.call(subject=markup, **{"amount": 5, "order": 1, markup: markup})
    books.call(markup)
    await books.world.agent(None, call("get_order", order=1), "Done.").run("Hello.")
    with suppress(KeyboardInterrupt, Denied), books.bridge.authorize("get_order"):
        raise KeyboardInterrupt
    extract = books.extract("--since", "2030-01-01", "--disclose")
    path = books.file(".html")
    assert books.audit("report", extract, "-o", path).exit_code == 0
    async with phones() as new_page:
        page, requests = await new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        await page.goto(path.as_uri())
        assert await page.locator("h3").all_inner_texts() == ["Ungoverned: 1", "Unknown: 1", "Met a refusal: 4"]
        headings = await page.locator("h2").all_inner_texts()
        assert (headings[0], headings[-2]) == ("Exceptions", "Every call")
        assert await page.locator(".totals dd").all_inner_texts() == ["10", "4", "1", "1", "4", "0", "0"]
        assert await page.locator("#calls tbody tr").count() == 10
        assert await page.locator("svg rect").count() == 8
        assert (await page.locator("#calls").inner_text()).count(markup) == 4
        assert (await page.locator("img, script").count(), requests) == (0, [path.as_uri()])
        await page.emulate_media(media="print")
        await page.set_viewport_size({"width": 958, "height": 700})  # US Letter on its side, within the margins.
        assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")
