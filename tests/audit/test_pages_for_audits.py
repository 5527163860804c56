"""The commands on the pages about extracts and retention run as they are printed."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import pytest

from spanseal.evidence.extracts import EVENTS

from support import outsiders
from support.books import FEBRUARY, RETAINING
from support.manual import blocks, text_of
from support.world import POLICY, ROOT


def run_lines(world, script, status=0, **options):
    results = [world.cli(*shlex.split(line, comments=True)[1:], **options) for line in script.splitlines()]
    assert [result.exit_code for result in results] == [status] * len(results), [each.output for each in results]
    return results[-1].output


def refunds():
    with Path("refunds.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def hand_over(world, *period):
    result = world.cli("export", *period, "--disclose", "-o", "extract.zip", "--force")
    assert (result.exit_code, f"a .pem file in {world.keys}." in result.output) == (0, True)
    shutil.copy(next(world.keys.glob("*.pem")), "operator.pem")


def test_an_auditor_gets_from_the_files_to_a_checked_spreadsheet(books):
    check, spreadsheet, _, join = blocks("auditors", "sh")
    ids, world = books.open(RETAINING).months(), books.world
    hand_over(world, *FEBRUARY)
    books.extract("--until", "2030-02-01").rename("previous.zip")

    said = re.sub(r"\d\d:\d\d:\d\d", "00:00:00", run_lines(world, check, locate=False)).splitlines()
    assert [line for line in blocks("auditors", "text")[0].splitlines() if line not in said] == [], said
    run_lines(world, spreadsheet, locate=False)
    (row,) = refunds()
    assert (row["decision_id"], row["status"], row["disclosed"]) == (ids[2][0], "executed", "TRUE")
    assert (row["args.amount"], ids[2][1] in Path("report.html").read_text()) == ("21", True)
    table = re.search(r"(?s)\| Column .*?\n\n", (ROOT / "docs" / "auditors.md").read_text())[0]
    assert {name for line in table.splitlines() for name in re.findall("`(.*?)`", line.split(" | ")[0])} <= row.keys()
    assert run_lines(world, check.partition(" --key")[0], 2, locate=False).startswith("Intact, but signer not checked")
    assert "joins previous.zip" in run_lines(world, join, locate=False)

    changed = books.changed("extract.zip", lambda files: files.update({EVENTS: files[EVENTS][1:]}), signed=False)
    changed.replace("extract.zip")
    assert run_lines(world, check, 1, locate=False).startswith("FAILED")
    Path("extract.zip").unlink()
    assert run_lines(world, check, 2, locate=False).startswith("Error")


@pytest.mark.parametrize("cosigned", [True, False])
def test_an_auditor_rules_out_a_rewritten_record(world, cosigned):
    with outsiders.witnesses("ash") as witnesses:
        policy = outsiders.enrolled(world, witnesses)
        with world.bridge().authorize("get_order"):
            pass
        if cosigned:
            assert world.cli("checkpoint", "--witnesses", policy).exit_code == 0
    shutil.copy(policy, "witnesses.txt")
    hand_over(world, "--since", "1h")
    said = run_lines(world, blocks("auditors", "sh")[2], 0 if cosigned else 1, locate=False)
    assert ("\nWitnessed" if cosigned else "FAILED") in said


def test_an_operator_hands_over_a_month(books):
    books.open(POLICY + blocks("auditing#Handing over a period", "yaml")[0]).months()
    run_lines(books.world, blocks("auditing#Handing over a period", "sh")[0])
    (row,) = refunds()
    page = text_of("auditing#Handing over a period") + text_of("auditors#2. Make the spreadsheet")
    assert [name for name in row if f"`{name}`" not in page] == []


def test_an_operator_keeps_400_days(books):
    ids = books.open().months()
    books.on("2031-04-01")
    run_lines(books.world, blocks("retention", "sh")[0])
    assert [entry.decision_id for entry in books.world.decisions()] == ids[3]


def test_a_call_with_events_in_two_periods_is_in_both_spreadsheets_with_one_start(books):
    paid = books.open().months()[2][0]
    books.on("2030-03-20")
    books.bridge.record_outcome(paid, {"status": "paid"}, observer="bank")
    for period in (FEBRUARY, ("--since", "2030-03-01")):
        assert books.audit("report", books.extract(*period), "-o", "refunds.csv", "--force").exit_code == 0
        (row,) = [row for row in refunds() if row["decision_id"] == paid]
        assert (row["status"], row["started"][:10]) == ("executed", "2030-02-10")
