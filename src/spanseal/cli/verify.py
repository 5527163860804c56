"""`spanseal verify`."""

import re
from collections.abc import Callable
from pathlib import Path

import click

from spanseal.audit.archive import read_bundle
from spanseal.audit.bundle import verify_bundle
from spanseal.audit.ledger import LedgerAudit, verify_decision
from spanseal.audit.trust import Trust, Verified
from spanseal.cli.options import json_option, location_options, trust_options
from spanseal.cli.output import progress, say, say_json
from spanseal.errors import Invalid, SpansealError
from spanseal.ledger.location import Location

_SIGNER_NOT_CHECKED = (
    "Anyone could have signed this. Name the signer that you trust with --key or --key-id, or pass --any-signer."
)


@click.command()
@click.argument("target", required=False)
@location_options
@trust_options
@json_option
def verify(target: str | None, location: Location, trust: Trust, any_signer: bool, as_json: bool) -> None:
    """Check the ledger, a decision id or a bundle.

    Exits 0 when the evidence holds, 1 when it does not, and 2 when it could not be checked. The trusted
    signers are those named by --key and --key-id, else those in the keys folder.
    """

    def check() -> Verified:
        if target is None:
            return verify_ledger(location, trust)
        if re.fullmatch(r"dec_\w+", target) and not Path(target).exists():
            with location.read() as records:
                return verify_decision(LedgerAudit(records, trust), target)
        return verify_bundle(read_bundle(Path(target)), trust).verified

    raise SystemExit(report(check, trust, any_signer, as_json))


def verify_ledger(location: Location, trust: Trust) -> Verified:
    with location.read() as records:
        audit = LedgerAudit(records, trust)
        with progress("Verifying", audit.head.size) as advance:
            return audit.everything(advance)


def report(check: Callable[[], Verified], trust: Trust, any_signer: bool = False, as_json: bool = False) -> int:
    """Prints how `check` went, and returns the exit status."""
    try:
        verified = check()
    except SpansealError as error:
        problems = error.problems if isinstance(error, Invalid) else (str(error),)
        result, status = ("failed", 1) if isinstance(error, Invalid) else ("could not check", 2)
        if as_json:
            say_json({"valid": False, "result": result, "problems": problems, "warnings": []})
        elif status == 2:
            raise
        else:
            say("FAILED: the evidence does not hold.", colour="red", bold=True)
            for problem in problems:
                say(f"  - {problem}")
        return status
    valid = trust.checked or any_signer
    if as_json:
        outcome = {"valid": valid, "result": "verified" if valid else "signer not checked", "problems": ()}
        signers = {"signers": verified.signers, "signer_checked": trust.checked}
        say_json(outcome | {"warnings": verified.warnings, "summary": verified.summary} | signers | verified.details)
        return 0 if valid else 2
    headline = "Verified" if valid else "Intact, but signer not checked"
    say(f"{headline}: {verified.summary}", colour="green" if valid else "yellow", bold=True)
    say(f"Signed by {', '.join(verified.signers)} ({'trusted' if trust.checked else 'signer not checked'}).")
    for warning in verified.warnings:
        say(f"Warning: {warning}", colour="yellow")
    if not valid:
        say(_SIGNER_NOT_CHECKED)
    return 0 if valid else 2
