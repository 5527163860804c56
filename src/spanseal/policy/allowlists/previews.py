"""Commands that name a destructive action, and only show what it would do."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from spanseal.policy.allowlists.options import DOCKER, KUBECTL, split


class _Program(NamedTuple):
    valued: str  # Matches the options that take the next word.
    looks: str = ""  # Matches the start of the operands, if the subcommand changes nothing.
    dry: str = ""  # Matches the options that make it a dry run.
    wet: str = ""  # Matches the options that undo those.
    verbs: str = ".*"  # Matches the start of the operands, if the subcommand has a dry run.


_DRY_RUN = "--dry-run(=(client|server|true))?"
_NOT_DRY = "--dry-run=(?!(client|server|true)$).*"
_TERRAFORM = _Program("--?(var|var-file|target|state|out|backup)", "plan|show|validate", "--?h(elp)?")
_DOCKER = _Program(DOCKER, "help", f"{_DRY_RUN}|--help", _NOT_DRY)
_VOLUMES = _Program("-[SA]|--(select|config|reportformat)", dry="-t|--test|--help")
_DISKS = _Program("-[bCHSotuwW]", dry="-l|--list|--help", wet="-[^l-].*|--(?!list|help).*")
_PROGRAMS = {
    # `--raw` sends its request whatever `--dry-run` says.
    "kubectl": _Program(
        KUBECTL, "auth can-i|get|describe|explain|logs|diff|help", f"{_DRY_RUN}|-h|--help", f"{_NOT_DRY}|--raw.*"
    ),
    "helm": _Program(
        "-n|--(?!(dry-run|help|debug|wait|no-hooks|keep-history|ignore-not-found)$).+",
        "help|list|status|history|get|show|search|template",
        f"{_DRY_RUN}|-h|--help",
        _NOT_DRY,
    ),
    "terraform": _TERRAFORM,
    "tofu": _TERRAFORM,
    "pulumi": _Program(
        "-[sCmtv]|--(stack|cwd|message|target)", "preview|help", "--preview-only|-h|--help", "--preview-only=.*"
    ),
    **dict.fromkeys(("docker", "podman", "docker-compose"), _DOCKER),
    "git": _Program(
        "-[Cc]|-q?[bB]|-[dfnqxX]*[eo]"
        "|--(git-dir|work-tree|namespace|config-env|attr-source|orphan|exclude|push-option|repo|exec|receive-pack)",
        dry="-[dfqruvxX]*n[dfqruvxX]*|--dry-run|--help",
        wet="--no-d.*",
        verbs="push|clean|rm|reflog (expire|delete)|filter-repo",
    ),
    "rsync": _Program(
        "-[a-zA-Z]*[efBTM]|--(exclude|include|filter|rsh|files-from|log-file|suffix|.*-dir|.*-dest|(ex|in)clude-from)",
        dry="-[avzrhiPlptgoDuqc]*n[avzrhiPlptgoDuqc]*|--dry-run|--list-only",
        wet="--no-(n|dry-run)",
    ),
    "npm": _Program("-w|--(workspace|prefix|registry|tag|access)"),
    **dict.fromkeys(("pnpm", "yarn", "uv", "poetry"), _Program("-[CF]|--(filter|dir|cwd|directory|project)")),
    "wipefs": _Program("-[otO]|--(offset|types|output)", dry="-[afq]*n[afq]*|--no-act|--help"),
    **dict.fromkeys(("lvremove", "vgremove", "pvremove"), _VOLUMES),
    **dict.fromkeys(("fdisk", "sfdisk", "gdisk", "parted"), _DISKS),
}


def operands_of(name: str, args: Sequence[str]) -> list[str]:
    """For a program that is not listed here, an option's value counts as one."""
    return split(args, _PROGRAMS[name].valued if name in _PROGRAMS else "")[1]


def is_preview(name: str, args: Sequence[str]) -> bool:
    if not (program := _PROGRAMS.get(name)):
        return False
    options, operands = split(args, program.valued)
    options = [option[:100] for option in options]  # Some of the patterns backtrack.
    subcommand = " ".join(operands[:2])
    if program.looks and re.match(f"({program.looks})( |$)", subcommand):
        return True
    return (
        re.match(f"({program.verbs})( |$)", subcommand) is not None
        and any(re.fullmatch(program.dry, option) for option in options)
        and not any(re.fullmatch(program.wet, option) for option in options)
    )
