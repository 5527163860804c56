"""Says what extracts show about their periods, and that they join.

An extract proves a range of positions. Dates are the operator's word, so what it shows of a period is less.
"""

from collections.abc import Sequence

from spanseal.audit.periods.reading import Extract
from spanseal.audit.progress import Meter, unmetered
from spanseal.audit.text import counted
from spanseal.audit.verifying.across_decisions import Standing, standing_after
from spanseal.audit.verifying.ledger import Audit
from spanseal.audit.verifying.trust import Verified
from spanseal.audit.verifying.whole_log import Census
from spanseal.audit.witnesses.checking import Outsiders, Witnessing
from spanseal.errors import Invalid
from spanseal.evidence.canonical import Json
from spanseal.evidence.extracts import Period
from spanseal.evidence.times import in_utc
from spanseal.ledger import log

DATES = (
    "Dates are the operator's word, and are not quite in the log's order. An event outside the range could bear a "
    "date in the period: only the extracts on either side can rule that out."
)


def verify_extracts(extracts: Sequence[Extract], outsiders: Outsiders, meter: Meter = unmetered) -> Verified:
    """In any order. Since they join, whoever vouches for the last event vouches for all."""
    extracts = sorted(extracts, key=lambda extract: (extract.first, extract.last))
    joins, furthest = [], extracts[0]
    for extract in extracts[1:]:
        joins.append(_join(furthest, extract))
        furthest = max(furthest, extract, key=lambda each: each.last)
    notes, warnings, described = list[str](), list[str](), []
    strays: dict[Extract, int] = {}
    seen = {each: Witnessing.of_files(each.files, each.checkpoint, outsiders) for each in extracts}
    standing, reached = Standing(), 0  # What one extract puts in force binds the next.
    earliest = "" if extracts[0].first == 1 else end_dates(extracts[0], extracts[0].seqs)[0]
    joined = (earliest, end_dates(furthest, furthest.seqs)[1])
    for extract in extracts:
        census, others = Census(), [each for each in extracts if each is not extract and each.period != Period()]
        for batch in extract.follow(meter):
            census.add(batch)
            for followed in batch.events:
                seen[extract].add(event := followed.event)
                if joins and event.seq > reached:
                    standing, reached = standing_after(standing, event, followed.decision), event.seq
                for other in others:
                    if event.body.occurred_at in other.period and event.seq not in other.seqs:
                        strays.setdefault(other, event.seq)
        values = sum(1 for _ in extract.disclosed())
        prefix = f"{extract.path}: " if joins else ""
        shown, doubted = ends(extract, extract.seqs, extract.checkpoint.size, extract.period, joined)
        if values:
            shown.append(f"It discloses the arguments of {counted(values, 'event')}, and all match their commitments.")
        doubted += seen[extract].warnings if extract is not furthest else ()
        notes += (prefix + note for note in shown)
        warnings += (prefix + warning for warning in (*doubted, *census.warnings()))
        described.append(_described(extract) | {"disclosed": values})
    warnings += (f"{each.path} lacks event {seq:,}, which is dated in its period." for each, seq in strays.items())
    first, last, signed = extracts[0].first, furthest.last, max(each.checkpoint.size for each in extracts)
    dated = [DATES] if any(extract.period != Period() for extract in extracts) else []
    verified = Verified(
        intact(range(first, last + 1), signed),
        tuple(dict.fromkeys(signer for extract in extracts for signer in extract.signers)),
        {"origin": furthest.head.origin, "first": first, "last": last, "events": last - first + 1}
        | {"log_events": signed, "extracts": described},
        tuple(warnings),
        (*notes, *joins, *dated),
    )
    return seen[furthest].conclude(verified, last)


def intact(seqs: range, log_size: int) -> str:
    return f"Events {seqs[0]:,} to {seqs[-1]:,} of a log of {log_size:,} are intact, and none between them is missing."


def ends(
    audit: Audit, seqs: range, log_size: int, period: Period, joined: tuple[str, str] | None = None
) -> tuple[list[str], list[str]]:
    """What a range's first and last event show of the period's two ends, and warnings of what they do not.

    `joined` has the first and last date of all the extracts that were checked with it. "" is the log's start.
    """
    notes, warnings = [f"Its period is {spelled(period)}."] if period != Period() else [], []
    begins, stops = end_dates(audit, seqs)
    start = f"It begins with event {seqs[0]:,}, dated {in_utc(begins)}"
    if seqs[0] == 1:
        notes.append(f"{start}, which is the log's first.")
    elif period.since and begins < period.since:
        notes.append(f"{start}, before the period begins.")
    elif period == Period():
        notes.append(f"{start}. Earlier events are not in it.")
    elif joined and period.since and joined[0] < period.since:
        notes.append(f"{start}. The extracts that it joins reach back past the period's start.")
    else:
        warnings.append(f"{start}. The period begins earlier, so its start may be missing.")
    end, later = f"It ends with event {seqs[-1]:,}, dated {in_utc(stops)}", log_size - seqs[-1]
    rest = f"The log then had {counted(later, 'later event')}" if later else "It was signed as the log's newest"
    if period.until and stops >= period.until:
        notes.append(f"{end}, when the period was over.")
    elif joined and period.until and joined[1] >= period.until:
        notes.append(f"{end}. The extracts that it joins reach past the period's end.")
    elif period.until:
        warnings.append(f"{end}. The period ends later, so its end may be missing. {rest}.")
    else:
        (warnings if later and period.since else notes).append(f"{end}. {rest}.")
    return notes, warnings


def end_dates(audit: Audit, seqs: range) -> list[str]:
    return [log.events_after(audit.records, seq - 1, 1)[0].parse().body.occurred_at for seq in (seqs[0], seqs[-1])]


def spelled(period: Period) -> str:
    since = f"from {in_utc(period.since)}" if period.since else "from the log's start"
    return f"{since} until {in_utc(period.until)}" if period.until else f"{since} onwards"


def _join(earlier: Extract, later: Extract) -> str:
    if earlier.head.origin != later.head.origin:
        raise Invalid(f"{earlier.path} and {later.path} are of different ledgers.")
    if later.first > earlier.last + 1:
        gap = f"events {earlier.last + 1:,} to {later.first - 1:,} are in neither"
        raise Invalid(f"{earlier.path} and {later.path} do not join: {gap}.")
    size = min(earlier.last, later.last)
    if earlier.root_at(size) != later.root_at(size):
        raise Invalid(f"{earlier.path} and {later.path} disagree on the first {size:,} events: the log was rewritten.")
    shared = counted(size - later.first + 1, "event")
    return f"{later.path} joins {earlier.path}: they agree on the log up to event {size:,}, and share {shared}."


def _described(extract: Extract) -> Json:
    begins, stops = end_dates(extract, extract.seqs)
    since, until = extract.period.since, extract.period.until
    return {
        "file": str(extract.path),
        "sha256": extract.digest,
        "first": extract.first,
        "last": extract.last,
        "first_dated": begins,
        "last_dated": stops,
        "since": since,
        "until": until,
        "reaches_start": extract.first == 1 or begins < (since or ""),
        "reaches_end": stops >= until if until else extract.last == extract.checkpoint.size,
    }
