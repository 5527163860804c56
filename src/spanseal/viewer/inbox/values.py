"""A call's exact arguments, for someone who does not read JSON. A model wrote them, so nothing in them may hide.

The private functions return HTML as plain strings, since a `Markup` for each piece makes a large value take seconds.
Text enters that HTML only through `_visible`, which escapes it.
"""

import html
import re
import unicodedata
from collections.abc import Mapping

import emoji
from markupsafe import Markup

# Unicode counts these as printable, though they leave no ink: fillers, variation selectors and the blank Braille cell.
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0000-\U000e0fff]")
_MAY_HIDE = re.compile(r"([^ -~])\1*")  # A run of one character. Escaping neither changes nor adds any such.
_BEYOND_ASCII = re.compile(r"[#*0-9]?[^\0-\x7f]+")  # A keycap begins with its digit.
_LONGEST_RUN_SEARCHED = 1000  # In characters. The search can take quadratic time.
_READS_AS_NO_TEXT = re.compile(r"[-+]?[\d.,]+|yes|no|nothing", re.IGNORECASE)
_NUMBER = re.compile(r"(-?)([0-9]+)(\.[0-9]+)?")
_UNGROUPED_DIGITS = 4
_SHORT_CHARACTERS = 40
_PREVIEWED = 4


def laid_out(value: object) -> Markup:
    """`value` is what `canonical.decode` gives."""
    return Markup(_laid_out(value))  # noqa: S704


def preview(arguments: Mapping[str, object] | None) -> list[tuple[str, object]]:
    """A few short arguments, to tell the calls of a list apart. Numbers come first, since an amount matters most."""
    plain = ((name, value) for name, value in (arguments or {}).items() if not isinstance(value, dict | list))
    short = (pair for pair in plain if all(len(str(each)) <= _SHORT_CHARACTERS for each in pair))
    return sorted(short, key=lambda pair: (type(pair[1]) not in (int, float), pair[1] in ("", None)))[:_PREVIEWED]


def visible(value: object) -> Markup:
    """Text in which each character that cannot be seen, or that would reorder the others, is replaced by its code."""
    return Markup(_visible(str(value)))  # noqa: S704


def hides_something(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(hides_something, [*value, *value.values()]))
    if isinstance(value, list):
        return any(map(hides_something, value))
    return isinstance(value, str) and any(map(_has_odd, _split_at_emoji(value)[::2]))


def _laid_out(value: object) -> str:
    match value:
        case Mapping() if value:
            rows = (f"<div><dt>{_text(name)}</dt><dd>{_laid_out(item)}</dd></div>" for name, item in value.items())
            return f'<dl class="fields">{"".join(rows)}</dl>'
        case list() if value:
            items = (f"<li>{_laid_out(item)}</li>" for item in value)
            return f'<ol class="items">{"".join(items)}</ol>'
        case str():
            return _text(value) + (" " + _note("(as text)") if _READS_AS_NO_TEXT.fullmatch(value) else "")
        case bool():
            return _note("yes" if value else "no")
        case int() | float():
            return _number(repr(value))
    return _note("nothing" if value is None else "an empty list" if isinstance(value, list) else "no fields")


def _visible(text: str) -> str:
    pieces = list(map(html.escape, _split_at_emoji(text)))
    pieces[::2] = [_MAY_HIDE.sub(_marked, piece) for piece in pieces[::2]]
    return f"<bdi>{''.join(pieces)}</bdi>"


def _marked(run: re.Match[str]) -> str:
    return _mark(run[1], len(run[0])) if _is_hidden(run[1]) else run[0]


def _split_at_emoji(text: str) -> list[str]:
    """Text and emoji by turns. Only in the sequences that Unicode lists are joiners and selectors part of a picture."""
    pieces, end = [], 0
    for run in _BEYOND_ASCII.finditer(text) if _has_odd(text) else ():
        for found in emoji.emoji_list(run[0]) if len(run[0]) <= _LONGEST_RUN_SEARCHED else ():
            start = run.start() + found["match_start"]
            if text.startswith(found["emoji"], start) and emoji.is_emoji(found["emoji"]):
                pieces += [text[end:start], found["emoji"]]
                end = start + len(found["emoji"])
    return [*pieces, text[end:]]


def _has_odd(text: str) -> bool:
    return any(_is_hidden(each) and each not in "\n\r\t" for each in set(text))


def _text(text: str) -> str:
    if not text:
        return _note("empty text")
    inner = text.strip(" ")
    before = len(text) - len(text.lstrip(" "))
    shown = _mark(" ", before) + _visible(inner) + _mark(" ", len(text) - len(inner) - before)
    return f'<span class="long">{shown}</span>' if len(text) > _SHORT_CHARACTERS else shown


def _is_hidden(character: str) -> bool:
    return not character.isprintable() or bool(_BLANK.match(character))


def _mark(character: str, times: int) -> str:
    if not times:
        return ""
    word = {" ": "space", "\t": "tab", "\n": "new line", "\r": "return"}.get(character)
    shown = (word or f"U+{ord(character):04X}") + (f" \u00d7{times:,}" if times > 1 else "")
    kind, title = "plain" if word else "odd", unicodedata.name(character, "").lower()
    marked = f'<mark class="{kind}" dir="ltr" title="{title}">{shown}</mark>'
    return f"{marked}<br>" if character == "\n" else marked


def _number(text: str) -> str:
    """The gaps between thousands are not characters, so a copied id is still exact."""
    parts = _NUMBER.fullmatch(text)
    if not parts or len(parts[2]) <= _UNGROUPED_DIGITS:
        return f'<span class="number">{text}</span>'
    groups = "".join(f"<span>{each}</span>" for each in f"{int(parts[2]):,}".split(","))
    return f'<span class="number">{parts[1]}{groups}{parts[3] or ""}</span>'


def _note(words: str) -> str:
    return f"<i>{words}</i>"
