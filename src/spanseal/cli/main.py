"""The `spanseal` command."""

import io
import pkgutil
import sys
from difflib import get_close_matches
from typing import Any

import click

from spanseal.cli.output import say
from spanseal.errors import Denied, Invalid, SpansealError

# Each is the function of that name in the module of that name. It is imported only when it is used, so the first
# sentence of its help is here too.
_GROUPS = {
    "Try it, and write a policy": {
        "demo": "Run a sample agent offline, then show and verify its evidence.",
        "policy": "Draft, check, test and explain a policy file, and see which were in force.",
        "replay": "Try a policy on recorded conversations, or on the ledger's retained calls.",
        "pins": "Review and accept tool definitions.",
    },
    "Put the gate where agents cannot reach it": {
        "gate": "Serve the gate over HTTP, to agents that hold only a credential from `spanseal clients add`.",
        "clients": "Add, list and revoke the credentials of the gate service.",
        "hook": "Put the gate service in front of a coding agent's tools.",
        "mcp": "Stand in front of an MCP server, and gate its tool calls.",
    },
    "See what agents do": {
        "log": "List decisions, oldest first.",
        "show": "Show one decision: who proposed, allowed, approved and ran what.",
        "status": "Show the halts, policies, budgets and waiting calls, and how far the log is witnessed.",
        "stats": "Count a period's calls, denials, unused rules, waits for approval, tokens and cost.",
        "serve": "Show decisions and traces as web pages, verified on each view.",
    },
    "Steer them": {
        "approvals": "See and answer the calls that wait for a person.",
        "halt": "Stop tool calls in every worker, from its next call on.",
        "conversations": "Start anew the conversation that a subject has behind MCP gateways.",
    },
    "Check the evidence, and hand it over": {
        "verify": "Check the ledger, a decision, a bundle, extracts or a trace.",
        "export": "Write a decision's evidence bundle, or an extract of a period.",
        "report": "List the tool calls of an extract, or of the ledger, one to a row.",
        "disclose": "Prove one value of a decision to an auditor.",
        "checkpoint": "Print a signed head of the log, to keep elsewhere.",
        "watch": "Follow the log, verify each new event, and pass it on.",
    },
    "Look after the ledger": {
        "keys": "Make, list and rotate signing keys.",
        "migrate": "Upgrade a ledger of an earlier release.",
        "restored": "Accept a ledger that was restored from a backup, or begin a new one in place of one that is lost.",
        "archive": "Move old events out of the ledger, into an extract.",
        "erase": "Destroy, for good, what could reveal the values of a subject's decisions, or of named ones.",
        "sync": "Show what is still due to LoopGrid Core, and deliver it.",
    },
}
_COMMANDS = [name for names in _GROUPS.values() for name in names]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return pkgutil.resolve_name(f"spanseal.cli.{cmd_name}:{cmd_name}") if cmd_name in _COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for heading, summaries in _GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in summaries.items()])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        named = next((word for word in args if word in _COMMANDS), None)
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if named is None:
                raise
            ctx.fail(f"Options go after the command: spanseal {named} {error.option_name} ...")

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _COMMANDS and not ctx.resilient_parsing:
            for name in get_close_matches(args[0].lower(), _COMMANDS, n=1, cutoff=0.7):
                ctx.fail(f"No such command {args[0]!r}. Did you mean {name!r}?")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Its reader has had enough, and Click ends quietly.
        except (KeyboardInterrupt, click.Abort):  # Click would exit 1, which says that the evidence does not hold.
            say("Interrupted.", error=True)
            ctx.exit(2)
        except OSError as error:
            say(f"Error: {error}", error=True)
            ctx.exit(2)
        except SpansealError as error:
            say(f"Error: {error}", error=True)
            ctx.exit(1 if isinstance(error, Invalid | Denied) else 2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="spanseal")
def main() -> None:
    """Authorize an AI agent's tool calls, and check the signed evidence of them.

    If you are new, run `spanseal demo`. `spanseal COMMAND --help` explains a command.

    Exit status: 0 for yes, 1 when evidence or a request does not hold, 2 when it could not be checked or done.
    """
