"""`spanseal stats`."""

from collections.abc import Iterable, Sequence
from datetime import datetime

import click

from spanseal.audit.periods.checking import spelled
from spanseal.audit.reports.figures import figures, spelled_cost, spelled_wait
from spanseal.audit.reports.tally import COUNTS, OBSERVED, Tally
from spanseal.audit.text import counted
from spanseal.audit.verifying.follower import Batch
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.trust import Trust, Verified
from spanseal.audit.verifying.whole_log import Census
from spanseal.cli.options import json_option, location_options, single_option, trust_options
from spanseal.cli.output import progress, say, say_table
from spanseal.cli.selection import since_option, until_option
from spanseal.cli.verify import report
from spanseal.evidence.canonical import Json, label
from spanseal.evidence.events import timestamp
from spanseal.evidence.extracts import Period
from spanseal.ledger.location import Location
from spanseal.replay import is_replay

_ROWS_FOR_A_PERSON = 10


@click.command()
@since_option
@until_option
@single_option("--workspace", type=label, metavar="ID", help="Count only this workspace.")
@location_options
@trust_options
@json_option
def stats(
    since: datetime | None,
    until: datetime | None,
    workspace: str | None,
    location: Location,
    trust: Trust,
    any_signer: bool,
    as_json: bool,
) -> None:
    """Count a period's calls, denials, unused rules, waits for approval, tokens and cost.

    It verifies the whole ledger, and prints no figure unless that holds. Exits 0 when it holds, 1 when it does not,
    and 2 when it could not be checked. Replays are left out, unless --workspace names one.
    """
    if since and until and since >= until:
        raise click.UsageError("--since must be before --until, which is not included in the period.")
    period, found = Period(timestamp(since) if since else None, timestamp(until) if until else None), Json()

    def check() -> Verified:
        with location.read() as records:
            audit, census = LedgerAudit(records, trust), Census()
            records.require_workspace(workspace)
            with progress("Verifying", len(audit.seqs)) as advance:

                def see(batch: Batch) -> None:
                    census.add(batch)
                    advance(len(batch.events))

                tally = Tally(period).up_to_the_head(audit, see)
            verified = census.conclude(audit)
            found.update(figures(tally, audit, period, workspace, is_replay))
        return Verified(verified.summary, verified.signers, found)

    status = report(check, trust, any_signer, as_json)
    if found and not as_json:
        _say_figures(found, period)
    raise SystemExit(status)


def _say_figures(found: Json, period: Period) -> None:
    for note in found["notes"]:
        say(note, colour="yellow")
    counts = [count for count in COUNTS if found[count] or count in COUNTS[:4]]
    headings = [count.replace("_", " ") for count in counts]
    scope = f" {spelled(period)}" * (period != Period()) + f" in {found['workspace']}" * bool(found["workspace"])
    rows = [[row["start"].replace("T", " ") + ":00" * (found["step"] == "hour"), *map(row.get, counts)]
            for row in found["over_time"] if row["calls"]]  # fmt: skip
    _section(f"{counted(found['calls'], 'call')}{scope}", [f"{found['step']} (UTC)", *headings], rows, "")
    if any(found[count] for count in OBSERVED):
        say('A call under "would" was only observed: its verdict was not enforced.')
    if found["no_verdict"]:
        say(f"The host gave no verdict on {counted(found['no_verdict'], 'call')}.")
    for name in ("tool", "rule", "agent"):
        shown = ["fired" if name == "rule" else "calls", *(count for count in counts if count.endswith("deny"))]
        rows = [[key, *map(row.get, shown)] for key, row in found[f"by_{name}"].items() if any(map(row.get, shown[1:]))]
        _section(f"Most denials, by {name}", [name, *(n.replace("_", " ") for n in shown)], rows[:_ROWS_FOR_A_PERSON])
        if len(rows) > _ROWS_FOR_A_PERSON:
            say(f"--json lists all {len(rows):,}.")
    never = ((each | {"workspaces": ", ".join(each["workspaces"])}).values() for each in found["never_fired"])
    _section("Rules that never fired", ["rule", "section", "policy", "workspaces"], never, "None that is known.")
    for sentence in found["unknown_rules"]:
        say(sentence, colour="yellow")
    approvals = found["approvals"]
    answers = {name: approvals[name] for name in ("asked", "approved", "rejected", "unanswered")}
    waits = {name: approvals[f"{name}_seconds"] for name in ("median", "p90", "longest")}
    answers |= {f"{name} wait": spelled_wait(seconds) for name, seconds in waits.items() if seconds is not None}
    _section("Approvals", list(answers), [answers.values()] if approvals["asked"] else [], "No call asked.")
    agents = {name: row for name, row in found["by_agent"].items() if row["model_calls"]}
    rows = [[name, *map(row.get, ("model_calls", "input_tokens", "output_tokens")), spelled_cost(row)]
            for name, row in agents.items()]  # fmt: skip
    headings = ["agent", "model calls", "tokens in", "tokens out", "cost"]
    _section("Tokens and cost", headings, rows, "No model call is on record.")
    if lacking := sum(row["without_cost"] for row in agents.values()):
        say(f"No cost is known for {counted(lacking, 'model call')}: that takes token counts, and a policy's `prices`.")


def _section(title: str, headings: Sequence[str], rows: Iterable[Iterable[object]], empty: str = "None.") -> None:
    say()
    say(title, bold=True)
    if lines := [[f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows]:
        say_table([heading.upper() for heading in headings], lines)
    elif empty:
        say(empty)
