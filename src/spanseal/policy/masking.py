"""Replaces what a pattern matches in every text of a value. RE2 runs the patterns, so no result can make that slow."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import re2

from spanseal.errors import BadInput

MASK = "[masked]"
SECRETS = "secrets"

# Those detectors of detect-secrets that know a secret by its shape. The others guess, from entropy or a nearby word.
_DETECTORS = (
    "AWSKey", "BasicAuth", "DiscordBotToken", "GitHubToken", "JwtToken", "Mailchimp", "Npm", "SendGrid", "Slack",
    "SquareOAuth", "Stripe", "TwilioKey",
)  # fmt: skip
_WITH_CONTEXT = ("AWSKey", "BasicAuth")  # In their patterns, the group is the secret.
_KEY_BEGINS, _KEY_ENDS = r"BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY", r"END [A-Z0-9 ]{0,30}PRIVATE KEY"
# The library lacks these, or finds only where they begin.
_MORE_SECRETS = (
    rf"(?s)-*{_KEY_BEGINS}.*?(?:{_KEY_ENDS}(?: BLOCK)?-*|$)",
    r"(?:^|[^A-Za-z0-9]|\\[nrt])(?P<secret>(?:sk-|github_pat_|glpat-|pypi-AgE|AIza|hf_)[\w-]{20,})",
    r"AccountKey=(?P<secret>[A-Za-z0-9+/]{86}==)",
    r"(?i)secret_?access_?key\W{1,6}(?P<secret>[A-Za-z0-9+/]{40})",
    r"://:(?P<secret>[^\s/@]+)@",
)
_KEY_EDGES = re.compile(f"({_KEY_BEGINS})|{_KEY_ENDS}")


class Mask:
    def __init__(self, patterns: Sequence[str]) -> None:
        """Raises `BadInput`. Of a pattern with a group named `secret`, only that is replaced."""
        sources = [source for each in patterns for source in (_secrets() if each == SECRETS else [each])]
        self._patterns = [_compiled(source) for source in sources]
        self._any = _compiled("|".join(f"(?:{source})" for source in sources))
        self._masks_keys = SECRETS in patterns

    def __call__(self, value: Any) -> Any:
        """A copy of a plain value. Keys and numbers are searched too, and so is JSON inside a text."""
        if isinstance(value, dict):
            masked: dict[str, Any] = {}
            for key, member in value.items():
                name = self._text(key)
                masked[f"{name} {len(masked)}" if name in masked else name] = self._member(key, member)
            return masked
        if isinstance(value, list):
            return list(map(self, _without_key_lines(value) if self._masks_keys else value))
        if isinstance(value, str):
            inside = self._inside_json(value)
            return self._text(inside, again=inside is not value)
        if isinstance(value, bytes | bytearray):
            return self._bytes(bytes(value))
        if value is None or isinstance(value, bool):
            return value
        return value if self._text(str(value)) == str(value) else MASK

    def _member(self, key: str, value: Any) -> Any:
        """Some secrets are known only by their key, so a member is also searched as JSON would show it."""
        value = self(value)
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            return value
        before, text = (each.encode("utf-8", "surrogatepass") for each in (f'"{key}": "', str(value)))
        if not self._any.search(whole := before + text + b'"'):
            return value
        spans = self._spans(whole, False, before)
        inside = ((start - len(before), min(end - len(before), len(text))) for start, end in spans)
        masked = _without(text, [(max(start, 0), end) for start, end in inside if max(start, 0) < end])
        return value if masked == text else masked.decode("utf-8", "surrogatepass") if isinstance(value, str) else MASK

    def _inside_json(self, text: str) -> str:
        """There, escapes can hide a match, and a match could swallow a quote."""
        if text.lstrip().startswith(("{", "[")):
            with suppress(ValueError):
                if (masked := self(parsed := json.loads(text))) != parsed:
                    return json.dumps(masked, ensure_ascii=False)
        return text

    def _text(self, text: str, again: bool = False) -> str:
        """`again` is for JSON whose texts have been masked. A pattern can still match across them."""
        given = text.encode("utf-8", "surrogatepass")
        return text if (masked := self._bytes(given, again)) is given else masked.decode("utf-8", "surrogatepass")

    def _bytes(self, text: bytes, again: bool = False) -> bytes:
        return _without(text, self._spans(text, again)) if self._any.search(text) else text

    def _spans(self, text: bytes, again: bool, key: bytes = b"") -> Iterator[tuple[int, int]]:
        """If the text begins with a `key`, only of the matches that begin in that."""
        for pattern in self._patterns:
            group = pattern.groupindex.get(b"secret", 0)
            for match in pattern.finditer(text):
                if key and match.start() >= len(key):
                    break
                start, end = match.span(group)
                if start < end and not (again and _is_done(pattern, text[match.start() : start + len(MASK)])):
                    yield start, end


def _is_done(pattern: Any, head: bytes) -> bool:
    """Whether a match has only found its own mask, within one text. Its rest would swallow the JSON that follows."""
    return head.endswith(MASK.encode()) and b'"' not in head and bool(pattern.fullmatch(head))


def _without_key_lines(members: list[Any]) -> Iterator[Any]:
    """In a file that is given as a list of lines, only the first of a private key has a shape to know it by."""
    in_key = False
    for member in members:
        yield MASK if in_key and isinstance(member, str) else member
        for edge in _KEY_EDGES.finditer(member) if isinstance(member, str) else ():
            in_key = bool(edge[1])


def _without(text: bytes, spans: Iterable[tuple[int, int]]) -> bytes:
    pieces, done = list[bytes](), 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], MASK.encode()]
        done = max(done, end)
    return b"".join([*pieces, text[done:]])


def _compiled(source: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(source.encode(), options)
    except re2.error:
        raise BadInput(f"RE2 cannot read the pattern {source}. It has no look-ahead or back-reference.") from None


@cache
def _secrets() -> list[str]:
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    classes: dict[str, Any] = {kind.__name__: kind for kind in get_mapping_from_secret_type_to_class().values()}
    sources = list(_MORE_SECRETS)
    for name in _DETECTORS:
        for pattern in classes[f"{name}Detector"].denylist:
            source = pattern.pattern.replace(r"\b", "")  # A key can follow an escape, such as \n.
            if name in _WITH_CONTEXT and pattern.groups:
                source = source.replace("([", "(?P<secret>[", 1)
            else:  # A key can be longer than what the library needs to know it by.
                source = rf"(?:{source})[\w-]*"
            sources.append(f"(?i){source}" if pattern.flags & 2 else source)
    return sources
