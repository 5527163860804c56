"""`spanseal replay`."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from spanseal.audit.text import counted
from spanseal.bridge import Bridge, embedded_in
from spanseal.cli.options import FILE, json_option, keyring_of, location_options, single_option
from spanseal.cli.output import progress, say, say_json, say_table
from spanseal.cli.policy import json_object
from spanseal.cli.steps import command
from spanseal.cli.telemetry import Exports, export_options, tracing
from spanseal.client.scope import checked_claims
from spanseal.errors import BadInput
from spanseal.evidence.canonical import Json, label
from spanseal.evidence.names import checked_name
from spanseal.evidence.times import moment
from spanseal.ledger.location import Location
from spanseal.ledger.state import halts
from spanseal.policy.combined import Policies
from spanseal.policy.loader import load_policy
from spanseal.policy.rules import PolicyFile
from spanseal.replay import comparing, counting, new_workspace, retained, traffic
from spanseal.replay.conversations import read_conversations
from spanseal.replay.driver import Player

_Stopped = Counter[tuple[str, str, str]]  # By rule, effect and reason.
_Altered = tuple[Json, comparing.Judged, comparing.Judged]  # Where the call is, and its verdicts before and after.
_ONLY_WITH_A_FILE = {"stream": "--stream", "approve_as": "--approve-as", "otlp": "--otlp", "spans_file": "--spans"}


@click.command()
@click.argument("file", type=FILE, required=False)
@click.option(
    "--policy", "policy_files", type=FILE, multiple=True, required=True, help="The policy to try. Repeatable."
)
@click.option(
    "--against",
    "old_files",
    type=FILE,
    multiple=True,
    help="List the calls that this policy judged otherwise. Exits 1 if any. Repeatable.",
)
@single_option("--workspace", type=label, metavar="ID", help="With no FILE: only this one. Default: all but replays.")
@click.option("--stream", is_flag=True, help="Stream each run.")
@click.option("--subject", metavar="NAME", help="Who the conversations act for.")
@click.option("--claims", multiple=True, callback=json_object, metavar="JSON", help="That subject's claims.")
@click.option("--now", type=moment, metavar="TIME", help="The time that conditions read. Default: when this starts.")
@click.option("--approve-as", metavar="NAME", help="Approve every asked call as this reviewer.")
@export_options
@location_options
@json_option
def replay(
    file: Path | None,
    policy_files: Sequence[Path],
    old_files: Sequence[Path],
    workspace: str | None,
    stream: bool,
    subject: str | None,
    claims: Json,
    now: datetime | None,
    approve_as: str | None,
    exports: Exports,
    location: Location,
    as_json: bool,
) -> None:
    """Try a policy on recorded conversations, or on the ledger's retained calls.

    FILE is JSON or JSON Lines, such as one {"messages": [...]} a line, in the format of OpenAI's Chat Completions
    or Responses, Anthropic's Messages, Bedrock's Converse, Gemini or Agent Framework. No model or tool is called.
    A file's evidence goes to a workspace of its own, so that it touches no real limit.
    """
    for option, name in {"--subject": subject, "--approve-as": approve_as}.items():
        if name is not None:
            checked_name(option, name)
    if checked_claims(claims) and file and not subject:
        raise click.UsageError("Claims belong to a subject. Name one with --subject.")
    if file is None:
        given = click.get_current_context().params
        for option in (option for key, option in _ONLY_WITH_A_FILE.items() if given[key]):
            raise click.UsageError(f"{option} needs a FILE of conversations.")
        overrides = {key: value for key, value in {"subject": subject, "claims": claims, "now": now}.items() if value}
        raise SystemExit(_replay_retained(location, workspace, policy_files, old_files, overrides, as_json))
    if workspace:
        raise click.UsageError("--workspace chooses calls from the ledger. Leave out either that or the file.")
    now = now or datetime.now(UTC)
    policy, old = ([_for_replay(path, now) for path in paths] for paths in (policy_files, old_files))
    for files in (policy, old):
        Policies(files)  # Files that contradict each other stop us before anything is written.
    conversations, hosted = counting.count(file)  # So does a bad line.
    workspace_id = new_workspace()

    async def play(bridge: Bridge) -> None:
        player = Player(bridge, stream=stream, subject=subject, claims=claims, reviewer=approve_as)
        with progress("Replaying", conversations) as advance:
            for n, conversation in enumerate(read_conversations(file), 1):
                if old:
                    comparing.number_calls(conversation, n)
                await player.play(conversation)
                advance(1)

    if old:
        with TemporaryDirectory() as folder:
            scratch = Location.of(Path(folder) / "old.db", Path(folder) / "keys")
            with Bridge(old, scratch.ledger, keys=scratch.keys, workspace_id=workspace_id) as bridge:
                asyncio.run(play(bridge))
            before = _judged(scratch, workspace_id)
    with Bridge(policy, location.ledger, keys=location.keys, workspace_id=workspace_id) as bridge:
        refuse_halts(bridge)
        with tracing(bridge, exports):
            asyncio.run(play(bridge))
    totals, stopped = counting.tally(location, workspace_id)
    totals |= {"hosted": hosted}
    changes = comparing.altered(before, _judged(location, workspace_id)) if old else ()
    altered: list[_Altered] = [
        ({"conversation": each.conversation, "call": each.call}, each.before, each.after) for each in changes
    ]
    if as_json:
        report = {"conversations": conversations, **totals, "by_rule": _by_rule(stopped), "workspace_id": workspace_id}
        say_json(report | ({"altered": [_as_json(*each) for each in altered]} if old else {}))
        raise SystemExit(1 if altered else 0)
    say(f"{counted(conversations, 'conversation')}, {_in_words(totals)}.", bold=True)
    if hosted:
        say(f"Not judged, since the provider ran them and no gate can stop that: {counted(hosted, 'call')}.")
    if approve_as:
        say(f"{totals['approved']} of the asked calls ran after approval by {approve_as}.")
    _say_stopped(stopped)
    if any("now" in each.reads for each in (*policy, *old)):
        say(f"Every call was judged as if at {now:%Y-%m-%d %H:%M} UTC. --now sets that time.")
    _say_altered(altered, old_files)
    say()
    say(f"To see the decisions: {command(location, 'log', '--workspace', workspace_id, '--kind', 'tool')}")
    raise SystemExit(1 if altered else 0)


def _replay_retained(
    location: Location,
    workspace: str | None,
    new_files: Sequence[Path],
    old_files: Sequence[Path],
    overrides: Json,
    as_json: bool,
) -> int:
    """Returns the exit status."""
    new, old = (Policies([load_policy(path) for path in paths]) for paths in (new_files, old_files))
    with location.read() as records:
        calls = list(traffic.in_ledger(records, lambda: keyring_of(location).secret(), workspace))
    if not any(past.has_arguments for past in calls):
        raise BadInput(
            f"The ledger has no call with retained arguments, and no FILE was given. {traffic.HOW_TO_RETAIN}"
        )
    after = list(retained.rulings(new, calls, **overrides))
    effects = Counter(ruling and ruling.effect for ruling in after)
    totals = {"allowed": effects["allow"], "asked": effects["ask"], "denied": effects["deny"]}
    totals = {"tool_calls": sum(totals.values()), **totals, "without_arguments": effects[None]}
    stopped = Counter((r.rule_id, str(r.effect), r.reason) for r in after if r and r.effect != "allow")
    altered: list[_Altered] = []
    for past, *both in zip(calls, retained.rulings(old, calls, **overrides), after, strict=True) if old_files else ():
        decision_id = past.entry.decision_id if past.entry else ""
        judged = [comparing.Judged(past.call.tool, each.effect, each.rule_id, decision_id) for each in both if each]
        if judged and judged[0].effect != judged[1].effect:
            altered.append(({"decision_id": decision_id}, judged[0], judged[1]))
    if as_json:
        report = {**totals, "by_rule": _by_rule(stopped)}
        say_json(report | ({"altered": [_as_json(*each) for each in altered]} if old_files else {}))
        return 1 if altered else 0
    say(f"From the ledger, {_in_words(totals)}.", bold=True)
    if effects[None]:
        say(f"Not judged, since their arguments were not retained: {counted(effects[None], 'call')}.")
    _say_stopped(stopped)
    reads = {name for file in (*new.files, *old.files) for name in file.reads}
    if lacking := sorted(reads & {"claims", "facts", "vouched"} - overrides.keys()):
        say(f"The ledger does not keep what these need, so they were empty: {', '.join(lacking)}.")
    _say_altered(altered, old_files)
    return 1 if altered else 0


def _for_replay(path: Path, now: datetime) -> PolicyFile:
    """A recording holds no tool definitions to pin and no token counts to price."""
    loaded = load_policy(path)
    return replace(loaded, settings=replace(loaded.settings, pins="off", meters=(), fixed_time=now))


def refuse_halts(bridge: Bridge) -> None:
    in_force = embedded_in(bridge).writer.read_blocking(halts.in_force)
    for halt_id, halt in in_force.items():
        if halt.workspace in (None, bridge.workspace_id):
            raise BadInput(f"The halt {halt_id} would apply to these calls too. Name another --ledger.")


def _judged(location: Location, workspace_id: str) -> dict[tuple[int, ...], comparing.Judged]:
    with location.read() as records:
        return comparing.judged(records, workspace_id)


def _by_rule(stopped: _Stopped) -> Json:
    return {rule_id: sum(n for key, n in stopped.items() if key[0] == rule_id) for rule_id, _, _ in stopped}


def _in_words(totals: Json) -> str:
    counts = ", ".join(f"{totals[name]} {name}" for name in ("allowed", "asked", "denied"))
    return f"{counted(totals['tool_calls'], 'tool call')}: {counts}"


def _say_stopped(stopped: _Stopped) -> None:
    if stopped:
        say()
        rows = ((rule_id, effect, calls, reason) for (rule_id, effect, reason), calls in stopped.most_common())
        say_table(("RULE", "EFFECT", "CALLS", "REASON"), rows, status_column=1)


def _as_json(place: Json, before: comparing.Judged, after: comparing.Judged) -> Json:
    rulings = {"before": before, "after": after}
    effects = {name: {"effect": one.effect, "rule_id": one.rule_id} for name, one in rulings.items()}
    return place | {"tool": after.tool} | effects | {"decision_id": after.decision_id}


def _say_altered(altered: Sequence[_Altered], old_files: Sequence[Path]) -> None:
    if not (old := " and ".join(map(str, old_files))):
        return
    say()
    if not altered:
        say(f"Every call gets the same effect as under {old}.", colour="green")
        return
    say(f"Another effect than under {old}: {counted(len(altered), 'call')}.", colour="red", bold=True)
    rows = (
        (*place.values(), after.tool, *(f"{each.effect} by {each.rule_id}" for each in (before, after)))
        for place, before, after in altered
    )
    say_table((*(key.removesuffix("_id").upper() for key in altered[0][0]), "TOOL", "BEFORE", "AFTER"), rows)
