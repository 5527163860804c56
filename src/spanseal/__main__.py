"""Starts the command line. A hook runs twice for each tool call of a coding agent, and so skips loading Click."""

import os
import sys


def main() -> None:
    match sys.argv[1:]:
        case ["hook", "run", "codex" | "gemini" | "claude-code" as client, *rest] if not rest or (
            len(rest) == 2 and rest[0] == "--config"
        ):
            from spanseal.adapters.hooks.running import run

            os._exit(run(client, rest[1] if rest else None))  # A thread that hangs must not hold up the answer.
        case _:
            from spanseal.cli import main as commands

            commands.main(prog_name="spanseal")


if __name__ == "__main__":
    main()
