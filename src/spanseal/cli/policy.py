"""`spanseal policy`."""

import json
from pathlib import Path

import click

from spanseal.cli.options import FILE, json_option
from spanseal.cli.output import say, say_json, say_table
from spanseal.evidence.canonical import Json, plain, without_repeats
from spanseal.evidence.names import checked_name
from spanseal.policy.loader import load_policy
from spanseal.policy.protocol import Call, Ruling
from spanseal.policy.table import decide_alone, one_tool, run_table


@click.group()
def policy() -> None:
    """Check, test and explain a policy file."""


@policy.command()
@click.argument("file", type=FILE)
@json_option
def check(file: Path, as_json: bool) -> None:
    """Load a policy as a bridge would, and name the line of any mistake."""
    loaded = load_policy(file)
    rules, limits = len(loaded.rules), len(loaded.limits) + len(loaded.settings.meters)
    if as_json:
        about = {"id": loaded.id, "version": loaded.version, "sha256": loaded.sha256, "default": loaded.default}
        say_json(about | {"rules": rules, "limits": limits})
    else:
        counts = f"rules: {rules}, limits: {limits}"
        say(f"{file} is valid: {loaded.id} v{loaded.version}, default {loaded.default}, {counts}.")


@policy.command()
@click.argument("file", type=FILE)
@click.argument("table", type=FILE)
@json_option
def test(file: Path, table: Path, as_json: bool) -> None:
    """Run a YAML TABLE of calls against the policy in FILE. Exits 1 if any gets another effect."""
    trials = list(run_table(load_policy(file), table))
    failed = [trial for trial in trials if not trial.passed]
    if as_json:
        failures = [{"line": t.line, "name": t.name, "expected": t.expected, **_answer(t.ruling)} for t in failed]
        say_json({"passed": len(trials) - len(failed), "failed": len(failed), "failures": failures})
    else:
        for trial in failed:
            say(f"{table}:{trial.line}: {trial.name}: expected {trial.expected}, got {_sentence(trial.ruling)}")
        say(f"{len(trials) - len(failed)} passed, {len(failed)} failed", colour="red" if failed else "green")
    raise SystemExit(1 if failed else 0)


def _arguments(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> Json:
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
@click.option("--args", multiple=True, callback=_arguments, metavar="JSON", help="Its arguments, with their defaults.")
@click.option("--subject", help="Who the call is for.")
@click.option("--agent", default="agent", help="The agent's name.")
@click.option("--history", type=one_tool, metavar="TOOL", multiple=True, help="A tool that has run. Repeatable.")
@json_option
def explain(
    file: Path, tool: str, args: Json, subject: str | None, agent: str, history: tuple[str, ...], as_json: bool
) -> None:
    """Say which rules and limits match one call, and why."""
    if subject is not None:
        checked_name("--subject", subject)
    loaded, call = load_policy(file), Call(tool, args, subject, agent, history)
    ruling, bound = decide_alone(loaded, call), loaded.variables(call)
    parts = [(rule.id, rule.effect, rule.selector) for rule in loaded.rules]
    rows = [
        (name, effect, selector.match(call, bound), " ".join(selector.when.source.split()) if selector.when else "")
        for name, effect, selector in (*parts, *((each.limit.id, "limit", each.selector) for each in loaded.limits))
    ]
    if as_json:
        rules = [dict(zip(("id", "effect", "match", "when"), row, strict=True)) for row in rows]
        say_json(_answer(ruling) | {"rules": rules})
        return
    say(_sentence(ruling), bold=True)
    if rows:
        say()
        say_table(("RULE", "EFFECT", "THIS CALL", "WHEN"), rows, status_column=1)


def _answer(ruling: Ruling) -> Json:
    return {"effect": ruling.effect, "rule_id": ruling.rule_id, "reason": ruling.reason}


def _sentence(ruling: Ruling) -> str:
    return f"{ruling.effect} by {ruling.rule_id}. {ruling.reason}".strip()
