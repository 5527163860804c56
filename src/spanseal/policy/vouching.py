"""Which values a text or a result vouches for. Two values are the same if they have the same `form`."""

import re
import string
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from itertools import islice

MAX_PHRASE_WORDS = 5
MIN_PHRASE_CHARACTERS = 4  # Or "June 13" would name the file 13.
MAX_WORDS = 5_000  # Of one message. Later ones vouch for nothing.

_START = r"https?:[/\\]|www\."
_USER = r"(?:(?<=[/\\])[/\\]*+[^\s/\\?#]*@)?"  # To a browser, even a quote does not end a user name.
_LINK = re.compile(
    rf"(?:(?<![a-z0-9])(?:{_START})|https?://|(?<=\]\()//){_USER}(?:(?!\]\((?:{_START}|//))[^\s<>\"`])++", re.IGNORECASE
)
_PATH = re.compile(r"\.\w+/")  # Where that of a link without a scheme begins.
_PLAIN_LINK = re.compile(r"(?:https?://|(?=www\.))([^\s/?#@\\]+)([/?#]\S*)?", re.IGNORECASE | re.ASCII)
# An IBAN, or the number of a card or a telephone, is one word even when it is written in groups.
_GROUPED = re.compile(
    r"(?<![\w.,@/-])(?:(?:[A-Z]{2}\d\d(?: [A-Z\d]{4}){2,7}|[a-z]{2}\d\d [a-z\d]{4}(?: \d{4}){1,6})(?: \d{1,3})?"
    r"|\+?\d{1,6}(?: \d{2,8}){2,7})(?![\w@/-]|[.,]\w)"
)
_BETWEEN = re.compile(r"[<>()\[\]\";|\u201c\u201d\u3001\u3002\uff0c]|,(?!\d)|['\u2019]s$")
# An address and an IBAN are whole by their shape, so a label or a dash can touch them. A bare colon can be a login's.
_SET_OFF = re.compile(
    r"(?:^[\u200e\u200f\u202a-\u202e]*|[\u2014\u300c\uff08\uff1a\uff1b])(?i:(?:mailto|to|b?cc|e-?mail|iban):)?"
    r"([\w.+'-]++@[\w.-]++|[A-Z]{2}\d\d[A-Z\d]{11,30})"
    r"(?=[\u200e\u200f\u202a-\u202e]*$|[\u2014\u300d\uff01\uff09\uff1b\uff1f]|\?subject=)"
)
_QUOTES = "\"'`*\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb"
_BEFORE, _AFTER = "([{<" + _QUOTES, ".,;:!?)]}>\u3002" + _QUOTES
# Unicode's own case rules would make two addresses one, as they turn the Kelvin sign into a k.
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


class Vouched:
    """`vouched(x)`: for a list, whether every member is."""

    def __init__(self, knows: Callable[[str], bool] = lambda _: False) -> None:
        self.knows = knows  # It is given a form.

    def __call__(self, value: object) -> bool:
        if isinstance(value, list | tuple):
            return all(map(self, value))
        return (found := form(value)) is not None and self.knows(found)


NOTHING_VOUCHED = Vouched()


def form(value: object) -> str | None:
    """None for what is neither text nor a number. A link keeps the case of its path, and loses its scheme."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    if link := _PLAIN_LINK.fullmatch(text):
        return f"\nlink {link[1].translate(_LOWER)}{(link[2] or '').removesuffix('/')}"  # No other form has a line end.
    return _ungrouped(text).translate(_LOWER) or None


def forms(value: object) -> set[str]:
    """Of a value, or of the members of a list."""
    if isinstance(value, list):
        return {each for member in value for each in forms(member)}
    return {found} if (found := form(value)) else set()


def links(value: object) -> list[str]:
    """Those in a text, or in all the texts of a list or a map."""
    return [link for text in texts(value) for found in _LINK.findall(text) if (link := _trimmed(found))]


def texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for member in (*value, *value.values()) if isinstance(value, Mapping) else value:
            yield from texts(member)


def phrases(text: str) -> set[str]:
    """The forms that free text vouches for. Nothing is cut out of the middle of an address, a link or a number."""
    text = _ungrouped(re.sub(r"[^\S\r\n]+", " ", text))
    words = [word[0] for word in islice(re.finditer(r"\S+", text), MAX_WORDS)]
    found, linked = set[str](), list[str]()
    for at, word in enumerate(words):
        linked += (whole := list(_whole_links(word)))
        pieces = [] if whole else _pieces(word.rstrip(_AFTER))[:20]
        found.update(whole, pieces, *(_SET_OFF.findall(piece)[:20] for piece in pieces))
        found.update(" ".join(words[at : at + count]) for count in range(1, MAX_PHRASE_WORDS + 1))
    bare = [phrase.lstrip(_BEFORE).rstrip(_AFTER) for phrase in found]
    bare += [f"{phrase}>" for phrase in bare if phrase.count("<") > phrase.count(">")]  # As in "Bob <bob@x.com>".
    return forms([*linked, *(phrase for phrase in bare if len(phrase) >= MIN_PHRASE_CHARACTERS)])


def _whole_links(word: str) -> Iterator[str]:
    """Not those inside an address, a longer host or the path of another link."""
    done = 0
    for found in _LINK.finditer(word):
        before, done = word[done : found.start()], found.end()
        if _PATH.search(before) or (found[0][0] in "wW" and re.fullmatch(r"\w[.@_-]", before[-2:])):
            return
        yield _trimmed(found[0])


def _pieces(word: str) -> list[str]:
    """Of a list that is written without spaces. Nothing in a link's path parts it."""
    end = path.end() if (path := _PATH.search(word)) else len(word)
    *others, last = _BETWEEN.split(word[:end])
    return [*others, last + word[end:]]


def _ungrouped(text: str) -> str:
    return _GROUPED.sub(lambda number: number[0].replace(" ", ""), text)


def _trimmed(found: str) -> str:
    """Without the punctuation of the sentence round it."""
    link = found.rstrip(_AFTER + "_~")
    return link + ")" if link.count("(") > link.count(")") and found[len(link) :].startswith(")") else link
