"""Writes a report for a spreadsheet or for a script."""

import csv
import json
import re
from collections.abc import Iterable
from typing import TextIO

import msgspec

from spanseal.audit.reports.calls import Call, Report, Row
from spanseal.audit.text import printable
from spanseal.evidence.times import to_seconds

MAX_SHEET_ROWS = 1_048_575  # Excel's, below the headings.
MAX_CELL_CHARACTERS = 32_000  # Excel breaks the row at 32,767.
# Where a spreadsheet could begin a formula. In much of Europe, a semicolon begins a cell.
_FORMULA = re.compile(r"""(?:^|(?<=;))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")
# Text that Excel would turn into another number or a date: 007, a card's number, 12e4, 1-2.
_NOT_A_NUMBER = re.compile(r"0[0-9]+|[0-9]{12,}|[0-9.]+[eE][-+]?[0-9]+|[0-9]{1,2}[-/][0-9]{1,4}")
_NEGATIVE_NUMBER = re.compile(r"-(0|[1-9][0-9]{0,10})(\.[0-9]+)?")  # No formula, and a sum must not pass it over.
# Part of ordinary writing, though Python does not call them printable: spaces, and the joiners of other scripts.
_WRITTEN = re.compile(r"([\xa0\u2009\u202f\u3000]|(?<=[^\x00-\u05ff])[\u200c\u200d])")
_EXACT_BELOW = 10**15  # Excel keeps 15 digits.


def write_csv(file: TextIO, report: Report, rows: Iterable[Row]) -> None:
    file.write("\ufeff")  # Without this mark, Excel does not read UTF-8.
    sheet, names = csv.writer(file), report.argument_names
    others = ["other_args"] if report.has_other_arguments else []
    disclosed = ["disclosed", *(f"args.{name}" for name in names), *others] if names else []
    sheet.writerow(map(cell, [*Call.__struct_fields__, *disclosed]))
    for call, arguments in rows:
        call.time, call.started = to_seconds(call.time), call.started and to_seconds(call.started)
        if call.policy_version and re.fullmatch(r"[0-9]+\.[0-9]*0", call.policy_version):
            call.policy_version = f"'{call.policy_version}"  # 1.10 is not 1.1.
        values = [", ".join(each) if isinstance(each, list | tuple) else each for each in msgspec.structs.astuple(call)]
        if names:
            given = arguments or {}
            values += [arguments is not None, *map(given.get, names)]
            values += [{name: given[name] for name in given if name not in names} or None for _ in others]
        sheet.writerow(map(cell, values))


def write_json(file: TextIO, _report: Report, rows: Iterable[Row]) -> None:
    for call, arguments in rows:
        document = msgspec.structs.asdict(call) | {"outcome": call.outcome and json.loads(call.outcome)}
        file.write(json.dumps(document | {"args": arguments}) + "\n")


def cell(value: object) -> str:
    """A number stays a number. Anything else stays text: an apostrophe goes before what would not."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float):
        return str(value) if abs(value) < _EXACT_BELOW else f"'{value}"
    text = as_text(value)
    if not _NEGATIVE_NUMBER.fullmatch(text):
        text = f"'{text}" if _NOT_A_NUMBER.fullmatch(text) else _FORMULA.sub("'", text)
    return text if len(text) <= MAX_CELL_CHARACTERS else f"{text[:MAX_CELL_CHARACTERS]}... (cut; --json has it all)"


def as_text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if text.isprintable():
        return text
    return "".join(part if n % 2 else printable(part) for n, part in enumerate(_WRITTEN.split(text)))
