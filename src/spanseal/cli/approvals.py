"""`spanseal approvals`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import click

from spanseal.cli.options import FILE, json_option, location_options, signer_option, writing
from spanseal.cli.output import say, say_json, say_table
from spanseal.errors import BadInput
from spanseal.evidence.canonical import Json, decode
from spanseal.evidence.payloads import Trace
from spanseal.evidence.signing import Signer
from spanseal.gate.approvals import held_arguments, record_review, waiting
from spanseal.gate.case import Refusal
from spanseal.gate.reviewers import OidcToken, review_by
from spanseal.ledger.location import Location
from spanseal.ledger.transaction import Transaction
from spanseal.policy.loader import load_policy


@click.group()
def approvals() -> None:
    """See and answer the calls that wait for a person."""


@approvals.command("list")
@click.option("--workspace", metavar="ID", help="Only this workspace's calls.")
@location_options
@json_option
def list_waiting(workspace: str | None, location: Location, as_json: bool) -> None:
    """List the unanswered calls, soonest to expire first."""
    with location.read() as records:
        found = [(records.entry(decision_id), expires_at) for decision_id, expires_at in waiting(records)]
    found = [(entry, expires_at) for entry, expires_at in found if workspace in (None, entry.workspace_id)]
    if as_json:
        for entry, expires_at in found:
            about = {name: getattr(entry, name) for name in ("decision_id", "workspace_id", "tool", "subject", "agent")}
            say_json(about | {"expires_at": expires_at})
    elif found:
        rows = ((e.decision_id, until[:19].replace("T", " "), e.workspace_id, e.tool, e.subject) for e, until in found)
        say_table(("DECISION", "EXPIRES (UTC)", "WORKSPACE", "TOOL", "SUBJECT"), rows)
    else:
        say("No call waits for a review.")


@approvals.command()
@click.argument("decision_id", metavar="ID")
@location_options
@signer_option
@json_option
def show(decision_id: str, location: Location, signers: Sequence[Signer], as_json: bool) -> None:
    """Show a waiting call with its exact arguments. It needs the keys folder."""
    with writing(location, signers, upgrade=False) as writer:
        call = writer.commit_blocking(lambda tx: _describe(tx, decision_id), sync=False).value
    if as_json:
        say_json(call)
        return
    say(f"{call['decision_id']}  {call['tool']}", bold=True)
    reviewers = " and ".join(", ".join(patterns) for patterns in call["reviewers"]) or "anyone but the subject"
    fields = {
        "Subject": call["subject"],
        "Agent": call["agent"],
        "Rule": f"{call['rule_id']} {call['reason']}".strip(),
        "Reviewers": reviewers + (f", with a token from {call['issuer']}" if call["issuer"] else ""),
        "Expires": f"{call['expires_at'][:19].replace('T', ' ')} UTC",
    }
    for name, value in fields.items():
        say(f"{name:<10} {value or '-'}")
    say("Arguments, as signed:")
    for line in json.dumps(call["arguments"], indent=2, ensure_ascii=False).split("\n"):
        say(line)


def _describe(tx: Transaction, decision_id: str) -> Json:
    decision, arguments = tx.decision(decision_id), held_arguments(tx, decision_id)
    if arguments is None or decision.terms is None or decision.ruling is None:
        raise BadInput(f"No arguments are held for {decision_id}: it was answered, has expired, or never asked.")
    return {
        "decision_id": decision.decision_id,
        "tool": decision.tool,
        "subject": decision.header.subject,
        "agent": decision.agent,
        "rule_id": decision.ruling["rule_id"],
        "reason": decision.ruling["reason"],
        "reviewers": decision.terms.reviewers,
        "issuer": decision.terms.issuer,
        "expires_at": decision.terms.expires_at,
        "arguments": decode(arguments),
    }


def _answering(name: str, approved: bool) -> None:
    @approvals.command(name, help=f"{name.capitalize()} a waiting call. The host then resumes its run.")
    @click.argument("decision_id", metavar="ID")
    @click.option("--reviewer", metavar="NAME", help="Who answers. It is recorded as asserted.")
    @click.option(
        "--token-file",
        type=click.File(encoding="utf-8-sig", errors="replace"),
        help="The reviewer's OIDC token, or - for standard input. The reviewer is recorded as verified.",
    )
    @click.option("--policy", "policy_file", type=FILE, help="With --token-file: the policy that names the issuer.")
    @click.option("--reason", default="", help="Recorded in the clear.")
    @location_options
    @signer_option
    @json_option
    def answer(
        decision_id: str,
        reviewer: str | None,
        token_file: IO[str] | None,
        policy_file: Path | None,
        reason: str,
        location: Location,
        signers: Sequence[Signer],
        as_json: bool,
    ) -> None:
        if bool(reviewer) == bool(token_file) or (token_file and not policy_file):
            raise click.UsageError("Give either --reviewer, or --token-file with --policy.")
        identity = load_policy(policy_file).settings.identity if policy_file else None
        who = OidcToken(token_file.read()) if token_file else str(reviewer)
        review = review_by(who, approved, reason, identity)
        with writing(location, signers) as writer:
            outcome = writer.commit_blocking(lambda tx: record_review(tx, decision_id, review, Trace())).value
        if isinstance(outcome, Refusal):
            raise outcome.error("The review", decision_id)
        if as_json:
            about = {"approved": approved, "reviewer": review.reviewer, "assurance": review.assurance}
            say_json({"decision_id": decision_id} | about)
        else:
            say(f"{'Approved' if approved else 'Rejected'} {decision_id} as {review.reviewer} ({review.assurance}).")


_answering("approve", approved=True)
_answering("reject", approved=False)
