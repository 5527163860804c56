"""`spanseal halt`."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial

import click
import msgspec

from spanseal.cli.options import json_option, location_options, login, recordable, signer_option, single_option, writing
from spanseal.cli.output import say, say_json
from spanseal.cli.steps import command
from spanseal.evidence.events import Actor
from spanseal.evidence.halts import Halt
from spanseal.evidence.signing import Signer
from spanseal.evidence.times import duration, in_utc
from spanseal.ledger.location import Location
from spanseal.ledger.records import Filter
from spanseal.ledger.state import halts
from spanseal.policy.patterns import Patterns
from spanseal.policy.schema import pattern, tool_pattern


def _pattern(text: str) -> str:
    """One that could match nothing would look like a halt, and stop no call."""
    if "," in text and "=" not in text:
        raise ValueError("it holds a comma. Repeat the option for each pattern.")
    return pattern(recordable(text))


def _tool(text: str) -> str:
    return tool_pattern(_pattern(text))


@click.command()
@click.option("--tool", "tools", type=_tool, metavar="PATTERN", multiple=True, help="Only these tools. Repeatable.")
@click.option("--agent", "agents", type=_pattern, metavar="PATTERN", multiple=True, help="Only these agents.")
@click.option("--subject", "subjects", type=_pattern, metavar="PATTERN", multiple=True, help="Only calls for them.")
@single_option("--workspace", type=recordable, metavar="ID", help="Only this workspace. Default: all of them.")
@click.option("--for", "lasting", type=duration, metavar="TIME", help="Such as 15m or 2h. Default: until lifted.")
@click.option("--reason", type=recordable, metavar="TEXT", help="Recorded in the clear, and told to the model.")
@single_option("--lift", "halt_id", type=recordable, metavar="ID", help="End this halt.")
@click.option(
    "--by", "operator", type=recordable, metavar="NAME", help="Who does it, as asserted. Default: your login."
)
@location_options
@signer_option
@json_option
def halt(
    tools: tuple[str, ...],
    agents: tuple[str, ...],
    subjects: tuple[str, ...],
    workspace: str | None,
    lasting: timedelta | None,
    reason: str | None,
    halt_id: str | None,
    operator: str | None,
    location: Location,
    signers: Sequence[Signer],
    as_json: bool,
) -> None:
    """Stop tool calls in every worker, from its next call on.

    A call is stopped if it matches each kind of option that is given. Without any, all calls are. A tool that is
    already running is not interrupted.
    """
    actor = Actor("human", operator or login())
    if halt_id:
        if tools or agents or subjects or workspace or lasting:
            raise click.UsageError("--lift ends a whole halt. To narrow one, make the new halt, then lift the old.")
        with writing(location, signers) as writer:
            lifted, _ = writer.commit_blocking(partial(halts.lift, halt_id=halt_id, reason=reason or "", actor=actor))
        if as_json:
            say_json({"decision_id": lifted, "lifts": halt_id})
        else:
            say(f"Lifted {halt_id} in {lifted}. `spanseal status` lists any other halts.")
        return
    if reason is None:
        raise click.UsageError("Say why with --reason. To end a halt, use --lift ID.")
    job = partial(halts.impose, halt=Halt(reason, tools, agents, subjects, workspace), actor=actor, lasting=lasting)
    with writing(location, signers) as writer:
        decision = writer.commit_blocking(lambda tx: tx.decision(job(tx))).value
    decision_id, made = decision.decision_id, msgspec.convert(decision.action, Halt)
    if as_json:
        say_json({"decision_id": decision_id} | msgspec.structs.asdict(made))
    else:
        say(f"Halted {in_words(made)}.", bold=True)
        say(f"To end it: {command(location, 'halt', '--lift', decision_id)}")
    _warn_of_unseen_names(location, made)


def in_words(halt: Halt) -> str:
    return f"{halt.scope()}, until {in_utc(halt.until) if halt.until else 'it is lifted'}"


def _warn_of_unseen_names(location: Location, halt: Halt) -> None:
    """After the halt is in force, since this can read the whole index."""
    given = {"tool": halt.tools, "agent": halt.agents, "subject": halt.subjects}
    with location.read() as records:
        unseen = [
            f"the {field} {each}"
            for field, patterns in given.items()
            for each in patterns
            if not any(map(Patterns([each]).__contains__, records.values_of(field)))
        ]
        if halt.workspace and not list(records.entries(Filter(workspace_id=halt.workspace), limit=1)):
            unseen.append(f"the workspace {halt.workspace}")
    for what in unseen:
        say(f"Warning: no call so far has had {what}. Check its spelling and case.", colour="yellow", error=True)
