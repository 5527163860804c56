"""The examples in the manual's pages, and ways to run them as they are printed."""

import ast
import inspect
import re
import shlex

from support.world import ROOT


def text_of(page):
    """`page` is a name under docs/, without its ending, or `name#Heading` for one section of it.

    The project's front page is `../README`.
    """
    name, _, heading = page.partition("#")
    text = (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")
    return re.search(rf"(?ms)^## {re.escape(heading)}\n.*?(?=^## |\Z)", text)[0] if heading else text


def blocks(page, language=r"\w*"):
    """The page's fenced blocks in that language, in order."""
    fenced = re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```$", text_of(page))
    return [body for name, body in fenced if re.fullmatch(language, name)]


def commands(script, swap=None):
    """The arguments of each `spanseal` line. `swap` maps what the reader would replace, such as an id, to its value."""
    for placeholder, value in (swap or {}).items():
        script = script.replace(placeholder, str(value))
    lines = re.findall(r"(?m)(?:^ *(?:\$ )?|&& )spanseal ((?:(?! && ).)*)", script.replace("\\\n", " "))
    return [shlex.split(line, comments=True) for line in lines]


def run_lines(world, script, status=0, swap=None, **options):
    """Runs each `spanseal` line and returns what each printed. `status` is for all of them, or a list of one each."""
    results = [world.cli(*arguments, **options) for arguments in commands(script, swap)]
    said = [result.output for result in results]
    assert results, script
    assert [each.exit_code for each in results] == (status if isinstance(status, list) else [status] * len(said)), said
    return said


async def execute(source, **names):
    """Runs Python that may `await` at its top level, with the `names` that it takes for granted. Returns its names."""
    running = eval(compile(source, "<the manual>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.iscoroutine(running):
        await running
    return names
