"""`spanseal verify`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import click

from spanseal.audit.targets import Verifier
from spanseal.audit.verifying.trust import Trust, Verified
from spanseal.audit.witnesses.checking import Outsiders
from spanseal.cli.core import comparison_options
from spanseal.cli.options import FILE, json_option, location_options, trust_options
from spanseal.cli.output import progress, say, say_json
from spanseal.cli.peers import backend_options, outsider_options
from spanseal.errors import Invalid, SpansealError
from spanseal.ledger.location import Location
from spanseal.loopgrid.fetching import Comparison

MAX_WARNINGS_SHOWN = 20
_SIGNER_NOT_CHECKED = (
    "Anyone could have signed this. Name the signer that you trust with --key or --key-id, or pass --any-signer."
)


@click.command()
@click.argument("target", required=False)
@click.argument("more", type=FILE, nargs=-1, metavar="[EXTRACT]...")
@click.option("--strict", is_flag=True, help="Fail on warnings, such as a missing span or an ungoverned call.")
@click.option("--checkpoint", "checkpoints", type=FILE, multiple=True, help="The ledger must extend it. Repeatable.")
@click.option("--disclosure", "disclosures", type=FILE, multiple=True, help="A disclosed value to check. Repeatable.")
@outsider_options
@backend_options
@comparison_options
@location_options
@trust_options
@json_option
def verify(
    target: str | None,
    more: Sequence[Path],
    strict: bool,
    checkpoints: Sequence[Path],
    disclosures: Sequence[Path],
    outsiders: Outsiders,
    backend_url: str | None,
    headers: Mapping[str, str],
    comparison: Comparison | None,
    location: Location,
    trust: Trust,
    any_signer: bool,
    as_json: bool,
) -> None:
    """Check the ledger, a decision, a bundle, extracts or a trace.

    TARGET is a decision id, a bundle, an extract, a trace id, or a trace's link or saved file from Jaeger, Tempo,
    Grafana, Aspire, Zipkin, MLflow or Application Insights, or in OTLP JSON. Without it, the whole ledger is checked.
    Several extracts must also join.

    Exits 0 when the evidence holds, 1 when it does not, and 2 when it could not be checked. The trusted
    signers are those named by --key and --key-id, else those in the keys folder.

    With --witnesses or --tsa-cert, it fails unless those outsiders vouch for the events. For a whole ledger, the
    witnesses that have a URL are also asked for the newest head that they saw.
    """
    verifier = Verifier(location, trust, checkpoints, disclosures, outsiders, backend_url, headers, strict, progress)
    of_target = partial(verifier.verify, target, more)

    def check() -> Verified:
        verified = comparison.verify(of_target, location, trust, target) if comparison else of_target()
        if strict and verified.warnings:
            raise Invalid(*verified.warnings)
        return verified

    raise SystemExit(report(check, trust, any_signer, as_json))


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
    for note in verified.notes:
        say(note)
    for warning in verified.warnings[:MAX_WARNINGS_SHOWN]:
        say(f"Warning: {warning}", colour="yellow")
    if len(verified.warnings) > MAX_WARNINGS_SHOWN:
        say(f"--json lists all {len(verified.warnings):,} warnings.", colour="yellow")
    if not valid:
        say(_SIGNER_NOT_CHECKED)
    return 0 if valid else 2
