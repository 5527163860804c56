"""A call's exact arguments, for someone who does not read JSON. A model wrote them, so nothing in them may hide."""

import re
import unicodedata
from collections.abc import Mapping
from itertools import groupby

from markupsafe import Markup, escape

# Unicode counts these as printable, though they leave no ink: fillers, variation selectors and the blank Braille cell.
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0000-\U000e0fff]")
_READS_AS_NO_TEXT = re.compile(r"[-+]?[\d.,]+|yes|no|nothing", re.IGNORECASE)
_NUMBER = re.compile(r"(-?)([0-9]+)(\.[0-9]+)?")
_UNGROUPED_DIGITS = 4
_SHORT_CHARACTERS = 40
_PREVIEWED = 4


def laid_out(value: object) -> Markup:
    """`value` is what `canonical.decode` gives."""
    match value:
        case Mapping() if value:
            row = Markup("<div><dt>{}</dt><dd>{}</dd></div>")
            rows = (row.format(_text(name), laid_out(item)) for name, item in value.items())
            return Markup('<dl class="fields">{}</dl>').format(Markup().join(rows))
        case list() if value:
            items = (Markup("<li>{}</li>").format(laid_out(item)) for item in value)
            return Markup('<ol class="items">{}</ol>').format(Markup().join(items))
        case str():
            return _text(value) + (" " + _note("(as text)") if _READS_AS_NO_TEXT.fullmatch(value) else "")
        case bool():
            return _note("yes" if value else "no")
        case int() | float():
            return _number(repr(value))
    return _note("nothing" if value is None else "an empty list" if isinstance(value, list) else "no fields")


def preview(arguments: Mapping[str, object] | None) -> list[tuple[str, object]]:
    """A few short arguments, to tell the calls of a list apart. Numbers come first, since an amount matters most."""
    plain = ((name, value) for name, value in (arguments or {}).items() if not isinstance(value, dict | list))
    short = (pair for pair in plain if all(len(str(each)) <= _SHORT_CHARACTERS for each in pair))
    return sorted(short, key=lambda pair: (type(pair[1]) not in (int, float), pair[1] in ("", None)))[:_PREVIEWED]


def visible(value: object) -> Markup:
    """Text in which each character that cannot be seen, or that would reorder the others, is replaced by its code."""
    pieces = []
    for hidden, run in groupby(str(value), lambda character: character if _is_hidden(character) else None):
        text = "".join(run)
        pieces.append(_mark(hidden, len(text)) if hidden else escape(text))
    return Markup("<bdi>{}</bdi>").format(Markup().join(pieces))


def hides_something(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(hides_something, [*value, *value.values()]))
    if isinstance(value, list):
        return any(map(hides_something, value))
    return isinstance(value, str) and any(_is_hidden(each) and each not in "\n\r\t" for each in value)


def _text(text: str) -> Markup:
    if not text:
        return _note("empty text")
    inner = text.strip(" ")
    before = len(text) - len(text.lstrip(" "))
    shown = _mark(" ", before) + visible(inner) + _mark(" ", len(text) - len(inner) - before)
    return Markup('<span class="long">{}</span>').format(shown) if len(text) > _SHORT_CHARACTERS else shown


def _is_hidden(character: str) -> bool:
    return not character.isprintable() or bool(_BLANK.match(character))


def _mark(character: str, times: int) -> Markup:
    if not times:
        return Markup()
    word = {" ": "space", "\t": "tab", "\n": "new line", "\r": "return"}.get(character)
    shown = (word or f"U+{ord(character):04X}") + (f" \u00d7{times:,}" if times > 1 else "")
    mark = Markup('<mark class="{}" dir="ltr" title="{}">{}</mark>')
    marked = mark.format("plain" if word else "odd", unicodedata.name(character, "").lower(), shown)
    return marked + Markup("<br>") if character == "\n" else marked


def _number(text: str) -> Markup:
    """The gaps between thousands are not characters, so a copied id is still exact."""
    parts = _NUMBER.fullmatch(text)
    if not parts or len(parts[2]) <= _UNGROUPED_DIGITS:
        return Markup('<span class="number">{}</span>').format(text)
    groups = Markup().join(Markup("<span>{}</span>").format(each) for each in f"{int(parts[2]):,}".split(","))
    return Markup('<span class="number">{}{}{}</span>').format(parts[1], groups, parts[3] or "")


def _note(words: str) -> Markup:
    return Markup("<i>{}</i>").format(words)
