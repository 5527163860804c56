"""`spanseal show`."""

import click

from spanseal.audit.ledger import Checked, LedgerAudit, alias_note
from spanseal.audit.timeline import timeline
from spanseal.audit.trust import Trust
from spanseal.cli.log import say_entries
from spanseal.cli.options import json_option, location_options
from spanseal.cli.output import say, say_json, say_table
from spanseal.ledger.keyring import public_keys_in
from spanseal.ledger.location import Location
from spanseal.ledger.records import Filter
from spanseal.loopgrid.view import decision_view


@click.command()
@click.argument("decision_id", metavar="ID")
@location_options
@json_option
def show(decision_id: str, location: Location, as_json: bool) -> None:
    """Show one decision: who proposed, allowed, approved and ran what."""
    trust = Trust(public_keys_in(location.keys))
    with location.read() as records:
        if as_json:
            view = decision_view(records, decision_id, trust)
            say_json(view)
            raise SystemExit(0 if view["verification"]["valid"] else 1)
        checked = LedgerAudit(records, trust).by_id(decision_id)
        if note := alias_note(decision_id, checked.decision):
            say(note, colour="yellow")
        say_decision(checked)
        if children := list(records.entries(Filter(parent_decision_id=checked.decision.decision_id))):
            say()
            say_entries(children)
    if not trust.checked:
        say("The signer was not checked: there is no keys folder. `spanseal verify --key` does that.", colour="yellow")


def say_decision(checked: Checked) -> None:
    decision, events = checked
    say(f"{decision.decision_id}  {decision.tool or decision.header.kind}  {decision.status}", bold=True)
    fields = {
        "Subject": decision.header.subject,
        "Agent": decision.agent,
        "Workspace": decision.opening.workspace_id,
        "Parent": decision.header.parent_decision_id,
        "Trace": decision.trace_id,
        "Signer": events[0].key_id,
    }
    for name, value in fields.items():
        if value:
            say(f"{name:<10} {value}")
    say()
    steps = timeline(decision, events)
    rows = ((step.seq, step.occurred_at[:23].replace("T", " "), step.sentence) for step in steps)
    say_table(("SEQ", "TIME (UTC)", "WHAT HAPPENED"), rows)
