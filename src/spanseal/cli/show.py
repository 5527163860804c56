"""`spanseal show`."""

import click

from spanseal.audit.reports.listing import listed
from spanseal.audit.reports.policies import facts_from
from spanseal.audit.verifying.ledger import Checked, LedgerAudit, alias_note
from spanseal.audit.verifying.timeline import story, timeline
from spanseal.audit.verifying.trust import Trust
from spanseal.cli.log import say_entries
from spanseal.cli.options import json_option, location_options, trust_options
from spanseal.cli.output import say, say_json, say_table
from spanseal.evidence.canonical import Json
from spanseal.ledger.location import Location
from spanseal.ledger.records import Filter
from spanseal.loopgrid.view import decision_view


@click.command()
@click.argument("decision_id", metavar="ID")
@location_options
@trust_options
@json_option
def show(decision_id: str, location: Location, trust: Trust, any_signer: bool, as_json: bool) -> None:
    """Show one decision: who proposed, allowed, approved and ran what. With --json it exits as `verify` does."""
    with location.read() as records:
        if as_json:
            raise SystemExit(_say_view(decision_view(records, decision_id, trust), trust, any_signer))
        audit = LedgerAudit(records, trust)
        checked = audit.by_id(decision_id)
        if note := alias_note(decision_id, checked.decision):
            say(note, colour="yellow")
        say_decision(audit, checked)
        if children := list(listed(records, Filter(parent_decision_id=checked.decision.decision_id))):
            say()
            say_entries(children)
    if not trust.checked and not any_signer:
        say("The signer was not checked. Name the one that you trust with --key or --key-id.", colour="yellow")


def _say_view(view: Json, trust: Trust, any_signer: bool) -> int:
    verification = view["verification"]
    status = 1 if not verification["valid"] else 0 if trust.checked or any_signer else 2
    result = ("verified", "failed", "signer not checked")[status]
    verification |= {"valid": status == 0, "result": result, "signer_checked": trust.checked}
    say_json(view)
    return status


def say_decision(audit: LedgerAudit, checked: Checked) -> None:
    decision, events = checked
    state = audit.state(decision)
    say(f"{decision.decision_id}  {decision.tool or decision.header.kind}  {state.word}", bold=True)
    if told := story(decision, events, state):
        say(told)
    fields = {
        "Subject": decision.header.subject,
        "Agent": decision.agent,
        "Client": decision.header.client,
        "Workspace": decision.opening.workspace_id,
        "Parent": decision.header.parent_decision_id,
        "Trace": decision.trace_id,
        "Signer": events[0].key_id,
    }
    for name, value in fields.items():
        if value:
            say(f"{name:<10} {value}")
    for n, teacher in enumerate(facts_from(*checked)):
        say(f"{'' if n else 'Facts from':<10} {teacher}")
    say()
    steps = timeline(decision, events)
    rows = ((step.seq, step.occurred_at[:23].replace("T", " "), step.sentence) for step in steps)
    say_table(("SEQ", "TIME (UTC)", "WHAT HAPPENED"), rows)
