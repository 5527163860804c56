"""`spanseal conversations`."""

from collections.abc import Sequence

import click

from spanseal.approvals.identity import checked_reason
from spanseal.cli.options import (
    json_option,
    location_options,
    login,
    recordable,
    signer_option,
    single_option,
    workspace_option,
    writing,
)
from spanseal.cli.output import say, say_json
from spanseal.evidence.events import Actor
from spanseal.evidence.signing import Signer
from spanseal.ledger.location import Location
from spanseal.ledger.records import Filter
from spanseal.ledger.state import conversations as state
from spanseal.ledger.transaction import Transaction


@click.group()
def conversations() -> None:
    """Start anew the conversation that a subject has behind MCP gateways."""


@conversations.command()
@single_option("--subject", metavar="NAME", callback=recordable, help="Whose conversation.")
@click.option("--no-subject", is_flag=True, help="That of the calls which name nobody.")
@click.option("--reason", default="", help="It is signed in the clear.")
@workspace_option
@location_options
@signer_option
@json_option
def reset(
    subject: str | None,
    no_subject: bool,
    reason: str,
    workspace: str,
    location: Location,
    signers: Sequence[Signer],
    as_json: bool,
) -> None:
    """Sign that a subject's next call has no history, facts or marks, and no share of a limit per run.

    Do it once the client has begun a new chat: a model that still holds what it read can still pass it on.
    """
    if bool(subject) == no_subject:
        raise click.UsageError("Give either --subject or --no-subject.")
    reason, operator = checked_reason(reason), Actor("human", login())

    def job(tx: Transaction) -> tuple[str, bool]:
        is_known = any(tx.records.entries(Filter(kind="tool", workspace_id=workspace, subject=subject)))
        return state.reset(tx, workspace, subject, reason, operator), is_known

    with writing(location, signers) as writer:
        decision_id, is_known = writer.commit_blocking(job).value
    if not is_known:
        say(f"Warning: the workspace {workspace} holds no call of that subject. Check both names.", error=True)
    if as_json:
        say_json({"decision_id": decision_id, "subject": subject, "workspace_id": workspace})
    else:
        say(f"The conversation of {subject or 'calls with no subject'} starts anew, by {decision_id}.", bold=True)
