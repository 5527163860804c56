"""Tells a program's options from its operands, for programs with too many options to list them all."""

import re
from collections.abc import Sequence


def after_options(words: Sequence[str], start: int, valued: str) -> int:
    """Where the first operand from `start` on is. The pattern `valued` matches the options that take the next word."""
    at = start
    while at < len(words) and words[at].startswith("-") and words[at] != "-":
        if words[at] == "--":
            return at + 1
        at += 2 if takes_value(words[at], valued) else 1
    return min(at, len(words))


def takes_value(option: str, valued: str) -> bool:
    return "=" not in option and re.fullmatch(valued, option) is not None


def split(words: Sequence[str], valued: str) -> tuple[list[str], list[str]]:
    """The options without the values that follow them, and the operands. They may come in any order."""
    options, operands, rest = list[str](), list[str](), iter(words)
    for word in rest:
        if word == "--":
            operands += rest
        elif word.startswith("-"):
            options.append(word)
            if takes_value(word, valued):
                next(rest, None)
        else:
            operands.append(word)
    return options, operands


# An option of these that is not known as a switch is taken to have a value.
KUBECTL = (
    r"-[nscflLokvp]|--(?!(all|all-namespaces|force|now|wait|recursive|ignore-not-found"
    r"|dry-run|help|cascade|interactive|stdin|tty|quiet|insecure-skip-tls-verify|warnings-as-errors"
    r"|disable-compression|match-server-version)$).+"
)
DOCKER = (
    r"-[ditTPq]*[acefhHlmpuvw]|--(?!(rm|detach|interactive|tty|no-tty|no-TTY|privileged|init|read-only|publish-all"
    r"|quiet|debug|tls|tlsverify|no-deps|build|service-ports|remove-orphans|quiet-pull|use-aliases|sig-proxy|replace"
    r"|no-healthcheck|oom-kill-disable|compatibility|dry-run|help|force|all|volumes)$).+"
)
