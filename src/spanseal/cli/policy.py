"""`spanseal policy`."""

import json
import shlex
import sys
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import click

from spanseal.audit.reports.policies import changes, digests_of, in_force_at
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.trust import Trust
from spanseal.cli.draft import draft
from spanseal.cli.options import FILE, json_option, location_options, trust_options
from spanseal.cli.output import say, say_json, say_table
from spanseal.cli.status import say_changes
from spanseal.errors import BadInput, SpansealError
from spanseal.evidence.canonical import Json, plain, without_repeats
from spanseal.evidence.events import timestamp
from spanseal.evidence.names import checked_name
from spanseal.evidence.times import in_utc, moment
from spanseal.ledger.location import Location
from spanseal.ledger.state import parameters, policies
from spanseal.policy import results
from spanseal.policy.combined import Policies
from spanseal.policy.document import likely
from spanseal.policy.loader import load_policy
from spanseal.policy.names import unknown_names
from spanseal.policy.protocol import Call, Facts, Ruling
from spanseal.policy.rules import PolicyFile, Selector
from spanseal.policy.warnings import unanswerable, warnings
from spanseal.replay import is_replay
from spanseal.replay.rehearsal import Rehearsal
from spanseal.replay.table import INTEGER, one_tool, run_table


@click.group()
def policy() -> None:
    """Draft, check, test and explain a policy file, and see which were in force."""


policy.add_command(draft)


@policy.command()
@click.argument("files", type=FILE, nargs=-1, required=True)
@location_options
@json_option
def check(files: tuple[Path, ...], location: Location, as_json: bool) -> None:
    """Load a policy, or several together, as a bridge would, and name the line of any mistake.

    If there is a ledger, it also warns of tools and arguments that the ledger has not seen.
    """
    together = _together(files)
    tools, schemas = _seen(location)
    for file, loaded in zip(files, together.files, strict=True):
        rules, limits = len(loaded.rules), len(loaded.limits) + len(loaded.settings.meters)
        doubts = [*warnings(loaded), *unanswerable(loaded, together.settings)]
        doubts += unknown_names(loaded, tools, schemas) if tools else ()
        if as_json:
            about = {"id": loaded.id, "version": loaded.version, "sha256": loaded.sha256, "default": loaded.default}
            say_json(about | {"rules": rules, "limits": limits, "warnings": doubts})
            continue
        counts = f"rules: {rules}, limits: {limits}"
        say(f"{file} is valid: {loaded.id} v{loaded.version}, default {loaded.default}, {counts}.")
        for doubt in doubts:
            say(f"Warning: {doubt}", colour="yellow")


@policy.command()
@click.argument("files", type=FILE, nargs=-1, required=True)
@click.argument("table", type=FILE)
@json_option
def test(files: tuple[Path, ...], table: Path, as_json: bool) -> None:
    """Run a YAML TABLE of calls against the policy in FILES. Exits 1 on another effect or a broken rule."""
    trials = list(run_table(_together(files), table))
    failed = [trial for trial in trials if not trial.passed]
    if as_json:
        failures = [
            {"line": t.line, "name": t.name, "expected": t.expected, **_answer(t.ruling)}
            | ({"cause": t.typo} if t.typo else {})
            for t in failed
        ]
        say_json({"passed": len(trials) - len(failed), "failed": len(failed), "failures": failures})
    else:
        for trial in failed:
            say(f"{table}:{trial.line}: {trial.name}: expected {trial.expected}, got {_sentence(trial.ruling)}")
            if trial.typo:
                say(f"  {trial.typo}")
        say(f"{len(trials) - len(failed)} passed, {len(failed)} failed", colour="red" if failed else "green")
    raise SystemExit(1 if failed else 0)


def _seen(location: Location) -> tuple[set[str], dict[str, parameters.Paths]]:
    """The tools, and the parameters of those whose schema is known. A policy is valid whatever its ledger's state."""
    if location.ledger == "spanseal.db" and not Path(location.ledger).exists():
        return set(), {}
    try:
        with location.read() as records:
            schemas = parameters.seen(records)
            return {*records.values_of("tool"), *schemas}, schemas
    except SpansealError as error:
        say(f"Names were not compared with the ledger's. {error}", error=True)
        return set(), {}


def _together(files: Iterable[Path]) -> Policies:
    return Policies([load_policy(file) for file in files])


def json_object(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> Json:
    try:
        (text,) = texts or ("{}",)
        arguments = plain(json.loads(text, object_pairs_hook=without_repeats))
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise click.BadParameter("""give one JSON object that repeats no key, such as '{"amount": 25}'.""")
    return arguments


@policy.command()
@click.argument("file", type=FILE)
@click.option("--tool", type=one_tool, metavar="NAME", required=True, help="The tool's name.")
@click.option("--args", multiple=True, callback=json_object, metavar="JSON", help="Its arguments, with their defaults.")
@click.option("--subject", help="Who the call is for.")
@click.option("--agent", default="agent", help="The agent's name.")
@click.option("--client", default="", help="The name of its credential, behind the gate service.")
@click.option("--server", default="", help="The name of the tool's MCP server.")
@click.option("--history", type=one_tool, metavar="TOOL", multiple=True, help="A tool that has run. Repeatable.")
@click.option("--claims", multiple=True, callback=json_object, metavar="JSON", help="The subject's claims.")
@click.option("--now", type=moment, metavar="TIME", help="When it is, such as 2026-03-01T14:30+01:00. Default: now.")
@click.option("--facts", multiple=True, callback=json_object, metavar="JSON", help="What is known, by fact, then key.")
@click.option("--mark", "marks", metavar="NAME", multiple=True, help="A mark that the conversation has. Repeatable.")
@click.option("--request", default="", metavar="TEXT", help="What the user wrote.")
@click.option("--vouched", metavar="VALUE", multiple=True, help="A value that a trusted tool returned. Repeatable.")
@json_option
def explain(
    file: Path,
    tool: str,
    args: Json,
    subject: str | None,
    agent: str,
    client: str,
    server: str,
    history: tuple[str, ...],
    claims: Json,
    now: datetime | None,
    facts: Json,
    marks: tuple[str, ...],
    request: str,
    vouched: tuple[str, ...],
    as_json: bool,
) -> None:
    """Say which rules and limits match one call, and why."""
    if subject is not None:
        checked_name("--subject", subject)
    loaded = load_policy(file)
    call = Call(
        tool, args, subject, agent, history, claims, now or datetime.now(UTC), _known(loaded, facts), client, server
    )
    rehearsal = Rehearsal(Policies([loaded]), replace(call, marks=marks), request, vouched)
    ruling, call = rehearsal.decide(tool, args, server), rehearsal.calls[-1]
    bound, due = loaded.variables(call), {each.rule_id: each.state for each in results.due(loaded.results, call)}
    parts: list[tuple[str, str, Selector]] = [(rule.id, rule.effect, rule.selector) for rule in loaded.rules]
    parts += ((each.limit.id, "limit", each.selector) for each in loaded.limits)
    parts += ((r.id, "withhold" if r.withhold else "mask" if r.mask else "mark", r.selector) for r in loaded.results)
    rows = [
        (
            name,
            effect,
            "reads result" if due.get(name) == "reads result" else selector.match(call, bound),
            " ".join(selector.when.source.split()) if selector.when else "",
        )
        for name, effect, selector in parts
    ]
    if as_json:
        rules = [dict(zip(("id", "effect", "match", "when"), row, strict=True)) for row in rows]
        say_json(_answer(ruling) | {"rules": rules})
        return
    say(_sentence(ruling), bold=True)
    if rows:
        say()
        say_table(("RULE", "EFFECT", "THIS CALL", "WHEN"), rows, status_column=1)
    for name, complaints in loaded.complaints(call).items():
        for complaint in complaints:
            say(f"{name} failed: {complaint}")


def _known(loaded: PolicyFile, facts: Json) -> Facts:
    """JSON has only text for keys, so one like "42" also stands for the number."""
    declared = [fact.id for fact in loaded.facts]
    for fact, known in facts.items():
        if fact not in declared:
            raise BadInput(f"--facts: the policy declares no fact `{fact}`.{likely(fact, declared)}")
        if not isinstance(known, dict):
            raise BadInput(f"""--facts: give `{fact}` as an object by key, as in '{{"{fact}": {{"42": ...}}}}'.""")
    return {
        fact: known | {int(key): value for key, value in known.items() if INTEGER.fullmatch(key)}
        for fact, known in facts.items()
    }


@policy.command()
@click.option("--workspace", metavar="ID", help="Only this workspace. Default: all but those of replays.")
@location_options
@trust_options
@json_option
def history(workspace: str | None, location: Location, trust: Trust, any_signer: bool, as_json: bool) -> None:
    """List the signed changes of policy, oldest first."""
    with location.read() as records:
        found = _changes(LedgerAudit(records, trust), workspace)
    if as_json:
        for change in found:
            say_json(change._asdict())
    elif found:
        say_changes(found)
    else:
        say(f"No policy file has been put in force{f' in the workspace {workspace}' if workspace else ''}.")
    _note_signer(trust, any_signer)


@policy.command()
@click.argument("decision_id", metavar="[DECISION]", required=False)
@click.option("--at", type=moment, metavar="TIME", help="Such as 2026-03-01T14:30, in UTC if it names no zone.")
@click.option("--workspace", metavar="ID", help="With --at: which workspace's, if there are several.")
@click.option("--id", "name", metavar="ID", help="With --at: which policy, if there are several.")
@location_options
@trust_options
@json_option
def show(
    decision_id: str | None,
    at: datetime | None,
    workspace: str | None,
    name: str | None,
    location: Location,
    trust: Trust,
    any_signer: bool,
    as_json: bool,
) -> None:
    """Print the exact text that was in force at a time, or behind a DECISION: a call's, or a change of policy.

    With neither, it prints the text that is in force now.
    """
    if decision_id and (at or workspace or name):
        raise click.UsageError("Give either a DECISION, or --at with its --workspace and --id.")
    with location.read() as records:
        audit = LedgerAudit(records, trust)
        digests = digests_of(audit, decision_id) if decision_id else [_in_force(audit, at, workspace, name)]
        if not digests:
            raise BadInput(f"No policy file gave a verdict in {decision_id}. Try `spanseal policy show --at TIME`.")
        if (source := policies.text(records, digests[0])) is None:
            raise BadInput(
                f"The ledger does not hold the text with the SHA-256 {digests[0]}. It holds only files that a bridge "
                "has put in force since the ledger's format version 2. Look for it in your version control."
            )
    # YAML is UTF-8, or UTF-16 with a byte order mark.
    text = source.decode("utf-16" if source[:2] in (BOM_UTF16_LE, BOM_UTF16_BE) else "utf-8-sig", "replace")
    if as_json:
        say_json({"sha256": digests[0], "text": text, "resumed_under": digests[1:]})
    elif sys.stdout.isatty():
        for line in text.expandtabs().splitlines():
            say(line)
    else:
        click.echo(source, nl=False)
    for digest in () if as_json else digests[1:]:
        say(f"The call was judged again under {digest[:16]}. See `spanseal policy history`.", error=True)
    _note_signer(trust, any_signer)


def _changes(audit: LedgerAudit, workspace: str | None) -> list[policies.Change]:
    return [change for change in changes(audit, workspace) if workspace or not is_replay(change.workspace_id)]


def _in_force(audit: LedgerAudit, at: datetime | None, workspace: str | None, name: str | None) -> str:
    when = timestamp(at)
    found = [change for change in in_force_at(_changes(audit, workspace), when) if name in (None, change.name)]
    if not found:
        raise BadInput(f"No such policy file was in force at {in_utc(when)}. See `spanseal policy history`.")
    if len({change.sha256 for change in found}) > 1:
        choices = ", or ".join(shlex.join(["--workspace", each.workspace_id, "--id", each.name]) for each in found)
        raise BadInput(f"Several policies were in force. Choose one with {choices}.")
    return found[0].sha256


def _note_signer(trust: Trust, any_signer: bool) -> None:
    if not trust.checked and not any_signer:
        say("The signer was not checked. Name the one that you trust with --key or --key-id.", error=True)


def _answer(ruling: Ruling) -> Json:
    return {"effect": ruling.effect, "rule_id": ruling.rule_id, "reason": ruling.reason}


def _sentence(ruling: Ruling) -> str:
    return f"{ruling.effect} by {ruling.rule_id}. {ruling.reason}".strip()
