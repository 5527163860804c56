"""Everything that is printed. Recorded text can hold anything, so it reaches a terminal only as text."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import click
from rich.cells import cell_len, set_cell_size

from spanseal.audit.text import printable

_STATUS_COLOURS = {
    **dict.fromkeys(("executed", "completed", "accepted", "allow"), "green"),
    **dict.fromkeys(("denied", "rejected", "expired", "failed", "deny", "changed"), "red"),
    **dict.fromkeys(("revoked", "halted", "in force"), "red"),
    **dict.fromkeys(("pending", "approved", "started", "unknown", "ungoverned", "ask", "new"), "yellow"),
}


def say(text: str = "", *, colour: str | None = None, bold: bool | None = None, error: bool = False) -> None:
    click.secho(printable(text), fg=colour, bold=bold, err=error)


def say_json(document: object) -> None:
    click.echo(json.dumps(document, default=repr))  # An altered index can hold bytes in any column.


def say_lines(lines: Iterable[str]) -> None:
    """Lines of ASCII, past Python's buffer, so that a kill leaves no half line and a stalled reader holds no lock."""
    stream = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
    for line in lines:
        data = f"{line}\n".encode("ascii")
        while data:
            data = data[stream.write(data) or 0 :]


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]], status_column: int | None = None) -> None:
    """Ids are never cut or wrapped, so that they can be copied."""
    lines = [list(headings), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(cell_len(line[n]) for line in lines) for n in range(len(headings))]
    for number, line in enumerate(lines):
        cells = [*(set_cell_size(cell, width) for cell, width in zip(line[:-1], widths, strict=False)), line[-1]]
        if number and status_column is not None:
            cells[status_column] = click.style(cells[status_column], fg=_STATUS_COLOURS.get(line[status_column]))
        click.secho("  ".join(cells).rstrip(), bold=None if number else True)


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal's standard error, and nothing anywhere else. Without a total, it only shows life."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda done: bar.advance(task, done)
