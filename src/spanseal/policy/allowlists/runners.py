"""Programs that run another one somewhere else: in a project's environment, a container or another machine.

Unlike those in `wrappers.py`, they have many options and gain more. So an option that is not known is not refused.
"""

from itertools import pairwise
from typing import NamedTuple

from spanseal.policy.allowlists.options import DOCKER, KUBECTL, after_options
from spanseal.policy.allowlists.wrappers import Command, Word, name_of


class _Runner(NamedTuple):
    verbs: tuple[str, ...]  # The subcommands that run a program. Empty if it always does.
    valued: str = ""  # Matches the options that take the next word.
    operands: int = 0  # Before the program, such as a container's name.
    joins: bool = False  # Whether it joins the words, and gives them to a shell.
    script: tuple[str, ...] = ()  # The options whose value is a shell line.


_UV = (
    r"-[pwPifC]|--(with.*|from|python(-platform)?|project|directory|package|(no-)?extra|(no-|only-)?group|env-file"
    r"|(default-)?index|(extra-)?index-url|index-strategy|find-links|cache-dir|config-(file|setting)|color|resolution"
    r"|prerelease|exclude-newer|link-mode|.*-package)"
)
_NPM = r"-[pwFC]|--(package|workspace|prefix|filter|dir|cwd|registry)"
_CONTAINERS = _Runner(("exec", "run"), DOCKER, 1)
_CONDA = _Runner(("run",), r"-[npr]|--(name|prefix|cwd|root-prefix)")
_AS_USER = _Runner((), r"-[ugGsw]|--(user|group|shell)", script=("-c", "--command"))
_RUNNERS = {
    **dict.fromkeys(("docker", "podman", "nerdctl", "docker-compose", "podman-compose"), _CONTAINERS),
    **dict.fromkeys(("kubectl", "oc"), _Runner(("exec", "run", "debug"), KUBECTL, 1)),
    **dict.fromkeys(("conda", "mamba", "micromamba"), _CONDA),
    **dict.fromkeys(
        ("poetry", "pipenv", "pdm", "hatch", "rye", "pixi"),
        _Runner(("run",), r"-[CPpe]|--(directory|project|env|environment)"),
    ),
    **dict.fromkeys(("npm", "pnpm", "yarn"), _Runner(("exec", "x", "dlx"), _NPM, script=("-c", "--call"))),
    **dict.fromkeys(("npx", "bunx"), _Runner((), _NPM, script=("-c", "--call"))),
    "uv": _Runner(("run",), _UV),
    "uvx": _Runner((), _UV),
    "pipx": _Runner(("run",), r"--(spec|python|index-url|pip-args)"),
    "bundle": _Runner(("exec",), "--gemfile"),
    "ssh": _Runner((), r"-[46AaCfGgKkMNnqsTtVvXxYy]*[BbcDEeFIiJLlmOoPpQRSWw]", 1, joins=True),
    "watch": _Runner((), r"-[nq]|--(interval|equexit)", joins=True),
    "flock": _Runner((), r"-[wE]|--(timeout|wait|conflict-exit-code)", 1, script=("-c", "--command")),
    "chroot": _Runner((), r"--(userspec|groups)", 1),
    "ionice": _Runner((), r"-[cnpPu]|--class(data)?"),
    "taskset": _Runner((), "", 1),
    "strace": _Runner((), r"-[a-zA-Z]*[eopsuEP]"),
    "runuser": _AS_USER,
    "su": _AS_USER._replace(operands=1),
}
_GROUPS = ("compose", "container", "tool")  # As in `docker compose exec` and `uv tool run`.


def delegated(command: Command, fed: str) -> Command | str | None:
    """The command, or the shell line, that a runner is asked to run. `fed` is the runner's own input."""
    if not (runner := _RUNNERS.get(name_of(command))):
        return None
    words, at = [word.text for word in command], 1
    valued = "|".join((runner.valued, *runner.script))
    if runner.verbs:
        at = after_options(words, at, valued)
        if at < len(words) and words[at] in _GROUPS:
            at = after_options(words, at + 1, valued)
        if at == len(words) or words[at] not in runner.verbs:
            return None
        at += 1
    at = after_options(words, at, valued)
    for _ in range(runner.operands + (words[at : at + 1] == ["-"])):  # As in `su - root`.
        # What follows a container's name is its own, even an option.
        at = at + 1 if runner is _CONTAINERS else after_options(words, at + 1, valued)
    options = [part for word in words[:at] for part in (word.split("=", 1) if word.startswith("--") else [word])]
    values = dict(pairwise(options))
    if line := next((values[option] for option in runner.script if option in values), None):
        return line
    if runner.joins:
        return " ".join(words[at:]) or fed or None
    entry = [Word(values["--entrypoint"])] if values.get("--entrypoint") else []
    inner = (*entry, *command[at:])
    # An image's own program can take options alone.
    return inner if inner and not inner[0].text.startswith("-") else None
