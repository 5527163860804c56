"""Writes a report as one page to print: totals, the exceptions, a chart, and then every call."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, timedelta
from math import ceil
from typing import NamedTuple, TextIO

import jinja2

from spanseal.audit.periods.checking import spelled
from spanseal.audit.reports.calls import RESULTS, Report, Row
from spanseal.audit.reports.sheets import as_text
from spanseal.audit.verifying.trust import Verified
from spanseal.evidence.times import to_seconds

MAX_BARS = 92  # A quarter has a bar for each day.
MAX_LABELS = 8
MAX_TOOLS = 40  # A model can make up names. The rest share one row.
MAX_PRINTED_COLUMNS = 4  # Of arguments. More would not fit the paper, so they are listed in one.
_EXCEPTIONS = {
    "ungoverned": "They ran without passing the gate, so nobody authorized them.",
    "unknown": "They were cleared to run, and no result is recorded. They may or may not have acted.",
    "refused": "They were denied, rejected or left to expire, or an attempt to answer or run them was refused.",
    "unenforced": "They were only observed. Enforcing the policy would have stopped them, or asked a person.",
    "irregular": "Their record is intact, but has something that needs explaining.",
    "unwitnessed": "No quorum of witnesses has cosigned their last event, so the key's holder could rewrite them.",
}

# The total of the calls that were refused has the plain word. This one also counts calls that ran.
_HEADINGS = {name: name.capitalize() for name in _EXCEPTIONS} | {"refused": "Met a refusal"}


class Bar(NamedTuple):
    day: date
    results: Counter[str]


class _Totals:
    def __init__(self, rows: Iterable[Row]) -> None:
        self.results, self.exceptions = Counter[str](), Counter[str]()
        self.tools: dict[str | None, Counter[str]] = defaultdict(Counter)
        self.days: dict[date, Counter[str]] = defaultdict(Counter)
        self.reviewed = 0
        for call, _ in rows:
            self.results[call.result] += 1
            self.exceptions.update(call.exceptions)
            self.reviewed += bool(call.reviewers)
            tool = call.tool if call.tool in self.tools or len(self.tools) < MAX_TOOLS else None
            self.tools[tool].update([call.result, *["reviewed"] * bool(call.reviewers), "all"])
            with suppress(ValueError):  # The key's holder can sign anything as a date.
                self.days[date.fromisoformat(call.time[:10])][call.result] += 1

    def bars(self) -> tuple[int, list[Bar]]:
        """How many days each stands for, and the bars."""
        if not self.days:
            return 1, []
        first = min(self.days)
        span = (max(self.days) - first).days + 1
        days = 1 if span <= MAX_BARS else 7 * ceil(span / 7 / MAX_BARS)
        bars = [Bar(first + timedelta(days=offset), Counter()) for offset in range(0, span, days)]
        for day, results in self.days.items():
            bars[(day - first).days // days].results.update(results)
        return days, bars


def write_html(file: TextIO, report: Report, rows: Iterable[Row], verified: Verified, signer_checked: bool) -> None:
    totals = _Totals(report.rows())
    days, bars = totals.bars()
    tallest = max((bar.results.total() for bar in bars), default=1)
    step = next(size for power in range(20) for n in (1, 2, 5) if 4 * (size := n * 10**power) >= tallest)

    def flagged(exception: str) -> Iterator[Row]:
        return (row for row in report.rows() if exception in row.call.exceptions)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("spanseal.audit.reports", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: as_text(value) if type(value) is str else "" if value is None else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"seconds": to_seconds, "text": as_text, "number": "{:,}".format}
    names = list(report.argument_names)
    file.writelines(
        environment.get_template("report.html").generate(
            verified=verified,
            signer_checked=signer_checked,
            period=spelled(report.wanted.period),
            scope=report.wanted.scope(),
            totals=totals,
            results=RESULTS,
            exceptions=_EXCEPTIONS,
            headings=_HEADINGS,
            rows=rows,
            flagged=flagged,
            bars=bars,
            days=days,
            step=step,
            top=step * ceil(tallest / step),
            label_every=ceil(len(bars) / MAX_LABELS),
            columns=names if len(names) <= MAX_PRINTED_COLUMNS else [],
            has_arguments=bool(names),
        )
    )
