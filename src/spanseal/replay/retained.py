"""Judges the ledger's retained calls again, each at its own time. It writes nothing."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from spanseal.policy.combined import Policies
from spanseal.policy.protocol import Ruling
from spanseal.replay.rehearsal import Rehearsal, Totals
from spanseal.replay.traffic import Past


def rulings(policies: Policies, calls: Iterable[Past], **overrides: Any) -> Iterator[Ruling | None]:
    """None for a call without its arguments, which only adds to `history` and `marks`.

    `overrides` are fields of each `Call`.
    """
    totals = defaultdict[str, Totals](Totals)
    earlier = defaultdict[tuple[str, str], tuple[set[str], set[str]]](lambda: (set(), set()))
    for past in calls:
        workspace_id = past.entry.workspace_id if past.entry else ""
        run = past.run or f"/{past.call.subject}"  # A subject's calls outside any run count as one run.
        history, marks = earlier[workspace_id, run]
        call = replace(past.call, history=tuple(sorted(history)), marks=tuple(sorted(marks)), **overrides)
        rehearsal, arguments = Rehearsal(policies, call, totals=totals[workspace_id], run=run), dict(call.args)
        ruling = rehearsal.run(call.tool, arguments, server=call.server) if past.has_arguments else None
        if ruling.effect != "deny" if ruling else past.entry and past.entry.status not in ("denied", "rejected"):
            history.add(call.tool)
            marks.update(rehearsal.screen(call.tool, arguments, server=call.server).marks)
        yield ruling
