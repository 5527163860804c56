"""Reads the spans in a saved or fetched trace, in the shape of any source. It may hold one document or many."""

import csv
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from spanseal.audit.text import as_text, read_text
from spanseal.audit.traces.sources import SOURCES
from spanseal.audit.traces.sources.application_insights import csv_rows
from spanseal.audit.traces.sources.aspire import EXPORTED_TRACES
from spanseal.audit.traces.sources.protocol import Incomplete, Span, as_trace_id
from spanseal.audit.verifying.unpacking import read_members
from spanseal.errors import BadInput
from spanseal.evidence.bundles import ATTESTATION, EVENTS, MANIFEST
from spanseal.evidence.canonical import without_repeats

__all__ = ["MAX_TRACE_BYTES", "NoSpans", "Span", "as_trace_id", "is_trace_archive", "parse_spans", "read_spans"]

MAX_TRACE_BYTES = 256_000_000
_GAP = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte order marks.
_NOR_CSV = (
    ". Nor is it CSV whose first line names the column operation_Id or OperationId. If it is a report, name the "
    "extract that it was made from"
)
_NAMES = ", ".join(source.name for source in SOURCES)


class NoSpans(BadInput):
    """It was understood, and is empty."""


def read_spans(path: Path) -> list[Span]:
    if not is_trace_archive(path):
        return parse_spans(str(path), read_text(path, MAX_TRACE_BYTES))
    files = ((f"{path}/{name}", data) for name, data in read_members(path, EXPORTED_TRACES))
    texts = ((name, as_text(name, data, MAX_TRACE_BYTES)) for name, data in files)
    return _some(str(path), [span for name, text in texts for span in _spans(name, text)])


def is_trace_archive(path: Path) -> bool:
    """Whether it is Aspire's export. What has a bundle's files is a bundle, whatever else was put into it."""
    try:
        if not path.is_file():  # Opening a pipe would use it up.
            return False
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (OSError, ValueError, RuntimeError, OverflowError, zipfile.BadZipFile):
        return False
    is_bundle = any(name.endswith((MANIFEST, ATTESTATION, EVENTS)) for name in names)
    return not is_bundle and any(map(EXPORTED_TRACES.fullmatch, names))


def parse_spans(source: str, text: str) -> list[Span]:
    return _some(source, _spans(source, text))


def _some(source: str, spans: list[Span]) -> list[Span]:
    if not spans:
        raise NoSpans(f"{source}: it holds no spans.")
    return spans


def _spans(source: str, text: str) -> list[Span]:
    spans: list[Span] = []
    line = 1
    try:
        for line, document in csv_rows(text) or _documents(source, text):
            spans += _read(f"{source}:{line}", document)
    except RecursionError:
        raise BadInput(f"{source}:{line}: this is not a trace: it is nested too deeply.") from None
    except csv.Error as error:
        raise BadInput(f"{source}: this is not CSV after line {line}: {error}. Export it again.") from None
    return spans


def _documents(source: str, text: str) -> Iterator[tuple[int, object]]:
    decoder, line, start, end = json.JSONDecoder(object_pairs_hook=without_repeats), 1, 0, 0
    while (at := _GAP.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, at), at
        try:
            document, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            cause = error.msg.removesuffix(" at") + (_NOR_CSV if error.pos == 0 else "")
            raise BadInput(f"{source}:{error.lineno}: this is not JSON: {cause}.") from None
        except ValueError as error:
            raise BadInput(f"{source}:{line}: this is not a trace: {error}.") from None
        yield line, document


def _read(where: str, document: object) -> list[Span]:
    if isinstance(document, list):
        return [span for each in document for span in _read(where, each)]
    for source in SOURCES:
        try:
            if (spans := source.read(document)) is not None:
                return list(spans)
        except Incomplete:
            raise BadInput(
                f"{where}: {source.name} says that it left spans out. Raise its limit, or ask it for less."
            ) from None
        except ValueError as error:
            raise BadInput(f"{where}: this is not a trace as {source.name} writes one: {error}.") from None
    raise BadInput(f"{where}: this is not a trace in a format that is read: {_NAMES}.")
