"""`spanseal approvals`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import click
import msgspec

from spanseal.approvals.desk import Desk
from spanseal.approvals.identity import identified
from spanseal.cli.options import FILE, json_option, location_options, signer_option, writing
from spanseal.cli.output import say, say_json, say_table
from spanseal.context import blocking
from spanseal.errors import BadInput
from spanseal.evidence.events import timestamp
from spanseal.evidence.refusals import too_few
from spanseal.evidence.signing import Signer
from spanseal.evidence.terms import in_words
from spanseal.evidence.times import in_utc, to_seconds
from spanseal.ledger.location import Location
from spanseal.ledger.state.approvals import waiting
from spanseal.loopgrid.mirror import NoCore
from spanseal.policy.loader import load_policy
from spanseal.protocol.messages import OidcToken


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
        found = [(records.entry(decision_id), expires_at) for decision_id, expires_at in waiting(records, workspace)]
    if as_json:
        for entry, expires_at in found:
            about = {name: getattr(entry, name) for name in ("decision_id", "workspace_id", "tool", "subject", "agent")}
            say_json(about | {"expires_at": expires_at})
    elif found:
        rows = ((e.decision_id, to_seconds(until), e.workspace_id, e.tool, e.subject) for e, until in found)
        say_table(("DECISION", "EXPIRES (UTC)", "WORKSPACE", "TOOL", "SUBJECT"), rows)
    else:
        say("No call waits for a review.")


@approvals.command()
@click.argument("decision_id", metavar="ID")
@location_options
@signer_option
@json_option
def show(decision_id: str, location: Location, signers: Sequence[Signer], as_json: bool) -> None:
    """Show the exact arguments of a call that waits or is approved. It needs the keys folder."""
    with writing(location, signers, upgrade=False) as writer:
        call = blocking(Desk(writer, NoCore(), None, lambda: None).get(decision_id))
    if call.arguments is None or call.expires_at is None:
        waits = call.status in ("waiting", "approved")
        cause = "it is from start_decision, or its seed was deleted" if waits else f"it is {call.status}"
        raise BadInput(f"No arguments are held for {decision_id}: {cause}. `spanseal show` tells its story.")
    if as_json:
        named = (
            "decision_id",
            "status",
            "tool",
            "subject",
            "agent",
            "rule_id",
            "reason",
            "approved_by",
            "missing",
            "halted",
        )
        say_json(
            {name: getattr(call, name) for name in named}
            | {
                "reviewers": [need.reviewers for need in call.needs if need.reviewers is not None],
                "issuer": next((need.issuer for need in call.needs if need.issuer), None),
                "needs": msgspec.to_builtins(call.needs),
                "expires_at": timestamp(call.expires_at),
                "arguments": call.arguments,
            }
        )
        return
    say(f"{call.decision_id}  {call.tool}", bold=True)
    more = f", and needs {call.missing} more" if call.missing else ""
    fields = {
        "Subject": call.subject,
        "Agent": call.agent,
        "Rule": f"{call.rule_id} {call.reason}".strip(),
        "Reviewers": in_words(call.needs),
        **({"Approved": f"by {', '.join(call.approved_by)}{more}"} if call.approved_by else {}),
        "Expires": in_utc(call.expires_at),
        **({"Halted": f"It cannot run until the halt is lifted ({call.halt_id})."} if call.halted else {}),
    }
    for name, value in fields.items():
        say(f"{name:<10} {value or '-'}")
    say("Arguments, as signed:")
    for line in json.dumps(call.arguments, indent=2, ensure_ascii=False).split("\n"):
        say(line)


def _answering(name: str, done: str, about: str) -> None:
    @approvals.command(name, help=about)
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
        reviewer_given = identified(who, name == "approve", reason, identity)
        review = reviewer_given.review
        with writing(location, signers) as writer:
            desk = Desk(writer, NoCore(), None, lambda: identity)
            blocking((desk.revoke if name == "revoke" else desk.answer)(decision_id, reviewer_given))
            missing = blocking(desk.get(decision_id, with_arguments=False)).missing if review.approved else 0
        if as_json:
            answer = {"approved": review.approved, "reviewer": review.reviewer, "assurance": review.assurance}
            say_json({"decision_id": decision_id} | answer | ({"missing": missing} if missing else {}))
        else:
            more = f" {too_few(missing).reason}" if missing else ""
            say(f"{done} {decision_id} as {review.reviewer} ({review.assurance}).{more}")


_answering("approve", "Approved", "Approve a waiting call. The host then resumes its run.")
_answering("reject", "Rejected", "Reject a waiting call. The host then resumes its run.")
_answering("revoke", "Revoked", "Take back an approval that has not been used.")
