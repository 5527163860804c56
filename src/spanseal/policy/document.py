"""Reads a YAML file into a validated model, with a file and a line for every mistake."""

import difflib
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from spanseal.errors import PolicyError

MAX_FILE_BYTES = 1_000_000
MAX_DEPTH_LEVELS = 32
MAX_VALUES = 200_000  # After aliases are expanded.

Place = tuple[str | int, ...]
M = TypeVar("M", bound=BaseModel)


def likely(word: str, known: Iterable[str]) -> str:
    """A sentence to append that suggests the nearest known word, or nothing."""
    close = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.5)
    return f" Did you mean `{close[0]}`?" if close else ""


def read_source(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PolicyError(f"{path}: {error.strerror}.") from None


class Unquoted(str):
    """A scalar that was typed without quotes."""

    __slots__ = ()


class Document:
    """Every scalar is read as text and typed by the model, so `version: 1.10` and `tools: [no]` stay as typed."""

    def __init__(self, path: Path, source: bytes | None = None) -> None:
        """`source` is the file's text, if that has been read already."""
        self.path = path
        self._lines: dict[Place, int] = {(): 1}
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # The value, its size and its depth.
        self._values = 0
        self.source = read_source(path) if source is None else source
        if len(self.source) > MAX_FILE_BYTES:
            raise PolicyError(f"{path}: the file is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
        self.sha256 = hashlib.sha256(self.source).hexdigest()
        self.data = self._parse()

    def validate(self, model: type[M]) -> M:
        try:
            return model.model_validate(self.data)
        except ValidationError as error:
            # A misspelt key also makes the right one "missing", and the misspelling is the cause.
            errors = sorted(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
            self.fail(errors[0]["loc"], _explain(errors[0], model))

    def line(self, place: Place) -> int:
        while place not in self._lines:
            place = place[:-1]
        return self._lines[place]

    def fail(self, place: Place, cause: str) -> NoReturn:
        self._fail_at(self.line(place), cause)

    def _fail_at(self, line: int, cause: str) -> NoReturn:
        raise PolicyError(f"{self.path}:{line}: {cause}") from None

    def _parse(self) -> Any:
        documents: list[Any] = []
        try:
            events = yaml.parse(self.source, Loader=yaml.BaseLoader)
            for event in events:
                if isinstance(event, yaml.NodeEvent) and (document := self._build(event, events, ())):
                    if documents:
                        self._fail_at(_line(event), "the file holds a second YAML document.")
                    documents.append(document)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            self._fail_at(mark.line + 1 if mark else 1, f"this is not valid YAML: {error.problem}.{_hint(error)}")
        except yaml.reader.ReaderError as error:
            line = self.source[: error.position].count(b"\n") + 1
            self._fail_at(line, f"this is not UTF-8 text: {error.reason}.")
        if not documents:
            self._fail_at(1, "the file is empty.")
        return documents[0]

    def _build(self, event: Any, events: Iterator[Any], place: Place) -> Any:
        self._lines.setdefault(place, _line(event))
        before = self._values
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._fail_at(_line(event), f'a pattern that starts with * needs quotes: "*{event.anchor}".')
            anchored, size, levels = self._anchors[event.anchor]
            self._count(event, size, len(place) + levels)
            return anchored
        self._count(event, 1, len(place))
        if event.tag:  # YAML would quietly drop the "!" of `when: ! allowed`.
            self._fail_at(_line(event), "YAML reads a leading ! as a tag. Put the whole value in quotes.")
        if isinstance(event, yaml.ScalarEvent):
            value: Any = event.value if event.style else Unquoted(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._build(item, events, (*place, n)) for n, item in enumerate(_members(events))]
        else:
            value = self._build_mapping(events, place)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._values - before, _levels(value))
        return value

    def _build_mapping(self, events: Iterator[Any], place: Place) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key in _members(events):
            if not isinstance(key, yaml.ScalarEvent):
                self._fail_at(_line(key), "a key must be a plain word.")
            if key.value in mapping:
                self._fail_at(_line(key), f"the key `{key.value}` appears twice. Is a `-` missing above it?")
            self._lines[*place, key.value] = _line(key)
            mapping[key.value if key.style else Unquoted(key.value)] = self._build(
                next(events), events, (*place, key.value)
            )
        return mapping

    def _count(self, event: Any, values: int, levels: int) -> None:
        if levels > MAX_DEPTH_LEVELS:
            self._fail_at(_line(event), f"the file is nested deeper than the limit of {MAX_DEPTH_LEVELS} levels.")
        self._values += values
        if self._values > MAX_VALUES:
            self._fail_at(_line(event), f"the file expands to more than the limit of {MAX_VALUES:,} values.")


def _levels(value: object) -> int:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return max((1 + _levels(member) for member in members), default=0)


def _members(events: Iterator[Any]) -> Iterator[Any]:
    while not isinstance(event := next(events), yaml.CollectionEndEvent):
        yield event


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _hint(error: yaml.MarkedYAMLError) -> str:
    if "\\t" in str(error.problem):
        return " Indent with spaces, not tabs."
    if error.problem_mark and "\u00a0" in (error.problem_mark.buffer or ""):
        return " The file holds a no-break space, as text copied from a page does. Use plain spaces."
    return " A value that starts with a quote or a sign, or holds `: `, must be in quotes as a whole."


def _explain(error: ErrorDetails, model: type[BaseModel]) -> str:
    words = [part for part in error["loc"] if isinstance(part, str)]
    name = f"`{words[-1]}`" if words else "the file"
    match error["type"]:
        case "extra_forbidden":
            known = [field.alias or key for key, field in _model_at(model, words[:-1]).model_fields.items()]
            return f"unknown key {name}.{likely(words[-1], known) or ' Known keys: ' + ', '.join(known) + '.'}"
        case "missing":
            return f"the key {name} is missing."
        case "model_type" | "dict_type":
            return f"{name} must be made of `key: value` pairs."
        case "value_error":
            return f"{name}: {error['ctx']['error']}"
    return f"{name}: {error['msg'][0].lower()}{error['msg'][1:]}."


def _model_at(model: type[BaseModel], keys: list[str]) -> type[BaseModel]:
    for key in keys:
        pending = [model.model_fields[key].annotation] if key in model.model_fields else []
        while pending:
            annotation = pending.pop()
            if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, BaseModel):
                model = annotation
            pending.extend(get_args(annotation))
    return model
