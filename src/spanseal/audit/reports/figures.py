"""What a tally adds up to for a period. `spanseal stats` prints this, and the viewer's overview draws it."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from spanseal.audit.reports.policies import in_force_at
from spanseal.audit.reports.tally import COUNTS, Key, Tally
from spanseal.audit.text import counted
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.errors import PolicyError
from spanseal.evidence.canonical import Json
from spanseal.evidence.extracts import Period
from spanseal.evidence.times import in_utc
from spanseal.ledger.state import policies
from spanseal.policy.loader import load_policy
from spanseal.policy.protocol import PolicySettings

MAX_STEPS = 62
# Each with the seconds at which it begins.
WAITS = {"under 1m": 0, "1m to 10m": 60, "10m to 1h": 600, "1h to 1d": 3600, "1d or more": 86_400}
_STEPS = {"day": 10, "month": 7, "year": 4}  # How much of a timestamp names one.
_USAGE = ("model_calls", "input_tokens", "output_tokens", "without_usage", "without_cost")

Tables = Mapping[str, Counter[Key]]


class _Text(NamedTuple):
    """What is needed of a policy file."""

    id: str
    rules: Mapping[str, str]  # The section of each.
    prices: PolicySettings


def figures(
    tally: Tally, audit: LedgerAudit, period: Period, workspace: str | None, is_replay: Callable[[str], bool]
) -> Json:
    """`period` is the tally's own, or else whole days. Replays count only if `workspace` names one."""

    def takes(name: str) -> bool:
        return not is_replay(name) if workspace is None else name == workspace

    @cache
    def text(sha256: str) -> _Text | None:
        source = policies.text(audit.records, sha256)
        return _read(source) if source else None

    tables, fired, replayed = defaultdict[str, Counter[Key]](Counter), set[tuple[str, str]](), 0
    judges: set[Key] = {(each.workspace_id, each.name, each.sha256, False) for each in _in_force(tally.changes, period)}
    for (where, day, name), table in tally.tables.items():
        if day < (period.since or "")[:10] or (period.until and f"{day}T00:00:00.000000+00:00" >= period.until):
            continue
        if takes(where):
            tables[name].update(table)
            fired.update((where, rule) for rule, _ in (table if name == "rule" else ()))
            judges.update((where, *judge) for judge in (table if name == "judge" else ()))
        elif workspace is None and name == "hour":
            replayed += sum(number for (_, count), number in table.items() if count == "calls")

    places, unknown = defaultdict[tuple[str, str, str], set[str]](set), set[str]()  # Each rule's workspaces.
    for where, name, sha256, by_host in (judge for judge in judges if takes(judge[0])):
        if sha256 and (known := text(sha256)):
            for rule, section in known.rules.items():
                places[known.id, rule, section].add(where)
        elif sha256 or by_host or name not in ("spanseal", "none"):  # Those are on the gate's own verdicts.
            cause = "the ledger has no readable text of it" if sha256 else "it is no policy file, but code"
            unknown.add(f"The rules of {name} cannot be known: {'the host gave its verdicts' if by_host else cause}.")
    step, over_time = _over_time(tables["hour"])
    totals = {count: sum(each[count] for each in over_time) for count in COUNTS}
    return {
        "since": period.since,
        "until": period.until,
        "workspace": workspace,
        **totals,
        "no_verdict": 2 * totals["calls"] - sum(totals.values()),
        "step": step,
        "over_time": over_time,
        "by_tool": _rows(tables["tool"], COUNTS),
        "by_rule": _rows(tables["rule"], ("fired", *COUNTS[1:-1])),
        "by_agent": _agents(tables, text),
        "never_fired": [
            {"rule": rule, "section": section, "policy": policy, "workspaces": sorted(workspaces)}
            for (policy, rule, section), workspaces in sorted(places.items())
            if not any((where, rule) in fired for where in workspaces)
        ],
        "unknown_rules": sorted(unknown),
        "approvals": _approvals(tables, totals["ask"]),
        "left_out_replayed": replayed,
        "notes": list(_notes(audit, period, tables["lost"], replayed)),
    }


def wait_range(seconds: int) -> str:
    return [name for name, start in WAITS.items() if start <= seconds][-1]


def spelled_wait(seconds: int) -> str:
    size, unit = next((each for each in ((86_400, "d"), (3600, "h"), (60, "m")) if seconds >= each[0]), (1, "s"))
    return f"{round(seconds / size, 1):g}{unit}"


def spelled_cost(agent: Json) -> str:
    known = f"{agent['known_cost']:,.{2 if agent['known_cost'] >= 0.1 else 4 if agent['known_cost'] >= 0.001 else 6}f}"
    return known if agent["cost"] is not None else f"at least {known}" if agent["known_cost"] else "unknown"


def _in_force(changes: Sequence[policies.Change], period: Period) -> list[policies.Change]:
    return [*in_force_at(changes, period.since or ""), *(each for each in changes if each.since in period)]


@lru_cache(1024)
def _read(source: bytes) -> _Text | None:
    try:
        file = load_policy("policy.yaml", source)
    except PolicyError:  # It may need an extra that is not installed here.
        return None
    limits = (*file.settings.meters, *(each.limit for each in file.limits))
    sections: dict[str, Sequence[Any]] = {"rules": file.rules, "limits": limits, "results": file.results}
    rules = {rule.id: section for section, members in sections.items() for rule in members}
    return _Text(file.id, rules, PolicySettings(prices=file.settings.prices))


def _rows(table: Mapping[Key, int], counts: Sequence[str]) -> dict[str, Json]:
    """Those with the most denials come first."""
    rows = defaultdict[str, Json](lambda: dict.fromkeys(counts, 0))
    for (name, count), number in table.items():
        rows[name][count] = number
    return dict(sorted(rows.items(), key=lambda r: (-r[1]["deny"] - r[1]["would_deny"], -r[1][counts[0]], r[0])))


def _over_time(hours: Counter[Key]) -> tuple[str, list[Json]]:
    """From the first call to the last, with the quiet steps between them."""
    if not hours:
        return "day", []
    first, last = (datetime.fromisoformat(pick(hours)[0][:10]) for pick in (min, max))
    days = [(first + timedelta(n)).date().isoformat() for n in range((last - first).days + 1)]
    step, width, starts = "hour", 13, [f"{day}T{hour:02}" for day in days[:2] for hour in range(24)]
    if len(days) > 2:
        step, width = next(s for s in _STEPS.items() if s[0] == "year" or len({d[: s[1]] for d in days}) <= MAX_STEPS)
        starts = [day[:width] for day in days]
    rows: dict[str, Json] = {start: {"start": start, **dict.fromkeys(COUNTS, 0)} for start in dict.fromkeys(starts)}
    for (hour, count), number in hours.items():
        rows[hour[:width]][count] += number
    return step, list(rows.values())


def _agents(tables: Tables, text: Callable[[str], _Text | None]) -> dict[str, Json]:
    """A run's closing event repeats the tokens of its model calls, so only the model calls are counted."""
    idle = {(agent, "calls"): 0 for agent, *_ in tables["model"]}
    rows, costs = _rows(idle | tables["agent"], (*COUNTS, *_USAGE)), defaultdict[str, Decimal](Decimal)
    for (agent, asked_for, model, in_force, has_usage, count), number in tables["model"].items():
        # A reply names a dated version of the model that the run asked for, or another that the call was routed to.
        models = (asked_for, model) if re.sub(r"[-@]\d{3}.*", "", str(model)) == asked_for else (model, asked_for)
        texts = [known for known in map(text, reversed(in_force)) if known]
        price = next(filter(None, (each.prices.price_of(name) for name in models for each in texts)), None)
        rows[agent][count] += number
        if count == "model_calls":
            rows[agent]["without_usage"] += 0 if has_usage else number
            rows[agent]["without_cost"] += 0 if has_usage and price else number
        elif price:
            costs[agent] += (price.input if count == "input_tokens" else price.output) * number / 1_000_000
    for agent, row in rows.items():
        row["known_cost"] = float(costs[agent])
        row["cost"] = row["known_cost"] if row["model_calls"] and not row["without_cost"] else None
    return rows


def _approvals(tables: Tables, asked: int) -> Json:
    waits, answers = sorted((seconds, number) for (seconds,), number in tables["wait"].items()), tables["answer"]
    ranks = list(zip(waits, accumulate(number for _, number in waits), strict=True))

    def wait_at(percent: int) -> int | None:
        return next((seconds for (seconds, _), rank in ranks if 100 * rank >= percent * ranks[-1][1]), None)

    return {
        "asked": asked,
        **{word: answers[word,] for word in ("approved", "rejected")},
        "unanswered": asked - answers.total(),
        "median_seconds": wait_at(50),
        "p90_seconds": wait_at(90),
        "longest_seconds": wait_at(100),
        "waits": {name: sum(number for seconds, number in waits if wait_range(seconds) == name) for name in WAITS},
    }


def _notes(audit: LedgerAudit, period: Period, lost: Counter[Key], replayed: int) -> Iterator[str]:
    if (removal := audit.removal()) and (period.since or "") < removal.before:
        yield (
            f"Decisions from before {in_utc(removal.before)} were archived, and only those that stayed in the ledger "
            "are counted. A rule that never fired here may have fired in the others."
        )
    if replayed:
        yield f"Left out: {counted(replayed, 'call')} of replays. Choose a replay's workspace to count it."
    if audit.records.version < 3:
        yield "This ledger's release recorded only the rule that decided a call, so others may have matched too."
    yield from (sentence for (sentence,) in sorted(lost))
