"""`spanseal replay`."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from spanseal.audit.text import counted
from spanseal.bridge import Bridge, embedded_in
from spanseal.cli.options import FILE, json_option, location_options, single_option
from spanseal.cli.output import progress, say, say_json, say_table
from spanseal.cli.policy import json_object
from spanseal.cli.steps import command
from spanseal.cli.telemetry import Exports, export_options, tracing
from spanseal.client.scope import checked_claims
from spanseal.errors import BadInput
from spanseal.evidence.canonical import Json
from spanseal.evidence.names import checked_name
from spanseal.evidence.times import moment
from spanseal.ledger.location import Location
from spanseal.ledger.state import halts
from spanseal.policy.loader import load_policy
from spanseal.policy.rules import PolicyFile
from spanseal.replay import comparing, counting, new_workspace
from spanseal.replay.conversations import read_conversations
from spanseal.replay.driver import Player


@click.command()
@click.argument("file", type=FILE)
@single_option("--policy", "policy_file", type=FILE, required=True, help="The policy to try.")
@single_option(
    "--against", "old_file", type=FILE, help="List the calls that this policy judged otherwise. Exits 1 if any."
)
@click.option("--stream", is_flag=True, help="Stream each run.")
@click.option("--subject", metavar="NAME", help="Who the conversations act for.")
@click.option("--claims", multiple=True, callback=json_object, metavar="JSON", help="That subject's claims.")
@click.option("--now", type=moment, metavar="TIME", help="The time that conditions read. Default: when this starts.")
@click.option("--approve-as", metavar="NAME", help="Approve every asked call as this reviewer.")
@export_options
@location_options
@json_option
def replay(
    file: Path,
    policy_file: Path,
    old_file: Path | None,
    stream: bool,
    subject: str | None,
    claims: Json,
    now: datetime | None,
    approve_as: str | None,
    exports: Exports,
    location: Location,
    as_json: bool,
) -> None:
    """Try a policy on recorded conversations.

    FILE is JSON or JSON Lines, such as one {"messages": [...]} a line, in the format of OpenAI's Chat Completions
    or Responses, Anthropic's Messages or Agent Framework. No model or tool is called. The evidence goes to a
    workspace of its own, so that it touches no real limit.
    """
    now = now or datetime.now(UTC)
    policy, old = _for_replay(policy_file, now), _for_replay(old_file, now) if old_file else None
    for option, name in {"--subject": subject, "--approve-as": approve_as}.items():
        if name is not None:
            checked_name(option, name)
    if checked_claims(claims) and not subject:
        raise click.UsageError("Claims belong to a subject. Name one with --subject.")
    conversations, hosted = counting.count(file)  # A bad line stops us before anything is written.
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
    altered = list(comparing.altered(before, _judged(location, workspace_id))) if old else []
    if as_json:
        by_rule = {rule_id: sum(n for key, n in stopped.items() if key[0] == rule_id) for rule_id, _, _ in stopped}
        report = {"conversations": conversations, **totals, "by_rule": by_rule, "workspace_id": workspace_id}
        say_json(report | ({"altered": [_as_json(each) for each in altered]} if old else {}))
        raise SystemExit(1 if altered else 0)
    counts = ", ".join(f"{totals[name]} {name}" for name in ("allowed", "asked", "denied"))
    say(f"{counted(conversations, 'conversation')}, {counted(totals['tool_calls'], 'tool call')}: {counts}.", bold=True)
    if hosted:
        say(f"Not judged, since the provider ran them and no gate can stop that: {counted(hosted, 'call')}.")
    if approve_as:
        say(f"{totals['approved']} of the asked calls ran after approval by {approve_as}.")
    if stopped:
        say()
        rows = ((rule_id, effect, calls, reason) for (rule_id, effect, reason), calls in stopped.most_common())
        say_table(("RULE", "EFFECT", "CALLS", "REASON"), rows, status_column=1)
    if any("now" in each.reads for each in (policy, old) if each):
        say(f"Every call was judged as if at {now:%Y-%m-%d %H:%M} UTC. --now sets that time.")
    if old:
        say()
        _say_altered(altered, old_file)
    say()
    say(f"To see the decisions: {command(location, 'log', '--workspace', workspace_id, '--kind', 'tool')}")
    raise SystemExit(1 if altered else 0)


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


def _as_json(each: comparing.Altered) -> Json:
    place = {"conversation": each.conversation, "call": each.call, "tool": each.after.tool}
    rulings = {"before": each.before, "after": each.after}
    effects = {name: {"effect": one.effect, "rule_id": one.rule_id} for name, one in rulings.items()}
    return place | effects | {"decision_id": each.after.decision_id}


def _say_altered(altered: Sequence[comparing.Altered], old_file: Path | None) -> None:
    if not altered:
        say(f"Every call gets the same effect as under {old_file}.", colour="green")
        return
    say(f"Another effect than under {old_file}: {counted(len(altered), 'call')}.", colour="red", bold=True)
    rows = (
        (conversation, call, after.tool, *(f"{each.effect} by {each.rule_id}" for each in (before, after)))
        for conversation, call, before, after in altered
    )
    say_table(("CONVERSATION", "CALL", "TOOL", "BEFORE", "AFTER"), rows)
