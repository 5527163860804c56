"""The `spanseal` command."""

import io
import pkgutil
import sys
from typing import Any

import click

from spanseal.cli.output import say
from spanseal.errors import Denied, Invalid, SpansealError

# Each is the function of that name in the module of that name, imported when it is used.
_COMMANDS = (
    *("demo", "replay", "policy", "halt", "status", "approvals", "pins", "log", "show"),
    *("verify", "export", "report", "disclose", "checkpoint", "watch", "serve"),
    *("keys", "migrate", "archive", "erase", "sync"),
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return pkgutil.resolve_name(f"spanseal.cli.{cmd_name}:{cmd_name}") if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Its reader has had enough, and Click ends quietly.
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

    Exit status: 0 for yes, 1 when evidence or a request does not hold, 2 when it could not be checked or done.
    """
