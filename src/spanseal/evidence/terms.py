"""Who may answer a call that asks, and when it has enough approvals. The gate and the verifier both use these rules."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from spanseal.evidence import refusals
from spanseal.evidence.payloads import Need, Review
from spanseal.evidence.refusals import Refusal

_RANDOM_ID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}")

# Unicode's default ignorable code points that are not of the category Cf, and the blank Braille pattern.
_UNSEEN = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2065\u2800\u3164\ufe00-\ufe0f\uffa0\ufff0-\ufff8\U000e0000-\U000e0fff]"
)

Naming = Callable[[str | None], str | None]


def person(name: str | None) -> str | None:
    """Names that differ only in case, Unicode form, spacing or characters that do not show are one person's."""
    if not name:
        return None
    shown = (c for c in _UNSEEN.sub("", name) if c.isspace() or unicodedata.category(c) not in ("Cf", "Cc"))
    return " ".join(unicodedata.normalize("NFKC", "".join(shown)).casefold().split())


def spelling(name: str | None) -> str | None:
    """As `person`, but it tells apart what only looks alike. Signed evidence holds if it holds by this."""
    return unicodedata.normalize("NFKC", name).strip().casefold() if name else None


def objection(
    needs: Sequence[Need], review: Review, parties: Iterable[str | None], who: Naming = person
) -> Refusal | None:
    """Why this person cannot give this answer. `parties` are the call's subject and agent."""
    if review.reviewer is None or who(review.reviewer) in map(who, parties):
        # The host, and whoever a call is for, can always call it off.
        return refusals.OWN_CALL if review.approved else None
    unmet = [refusal for need in needs if (refusal := _unmet(need, review))]
    # Anyone whom a rule names can reject. Only where a rule counts its approvals can several people share them.
    one_is_enough = not review.approved or any(need.count for need in needs)
    return unmet[0] if unmet and (len(unmet) == len(needs) or not one_is_enough) else None


def is_reviewer(needs: Sequence[Need], review: Review, parties: Iterable[str | None]) -> bool:
    """Whether an asking rule names this person, who is no party to the call. Such a person can at least reject."""
    return person(review.reviewer) not in map(person, parties) and any(not _unmet(need, review) for need in needs)


def is_among(review: Review, others: Iterable[Review]) -> bool:
    return any(person(each.reviewer) == person(review.reviewer) for each in others)


def people(reviews: Iterable[Review]) -> tuple[str, ...]:
    """Each person once, as their name was first spelt."""
    names: dict[str | None, str] = {}
    for review in reviews:
        names.setdefault(person(review.reviewer), str(review.reviewer))
    return tuple(names.values())


def shortfall(needs: Sequence[Need], approvals: Collection[Review], who: Naming = person) -> int:
    """How many more people must approve, at the least."""
    given = ({who(each.reviewer) for each in approvals if not _unmet(need, each)} for need in needs)
    return max(0, *((need.count or 1) - len(people) for need, people in zip(needs, given, strict=True)))


def helps(needs: Sequence[Need], approvals: Collection[Review], review: Review) -> bool:
    """Whether a rule that lacks approvals would get one more."""
    return any(shortfall([need], [*approvals, review]) < shortfall([need], approvals) for need in needs)


def lack(
    needs: Sequence[Need], approvals: Sequence[Review], parties: Collection[str | None], who: Naming = person
) -> Refusal | None:
    """Why these approvals are not enough."""
    objections = {each: objection(needs, each, parties, who) for each in approvals}
    missing = shortfall(needs, [each for each in approvals if not objections[each]], who)
    return next(filter(None, objections.values()), refusals.too_few(missing)) if missing else None


def in_words(needs: Sequence[Need]) -> str:
    """Who may approve."""
    parts = []
    for need in needs:
        many, names = (need.count or 1) > 1, " or ".join(need.reviewers or ()) or "nobody"
        if need.reviewers is None:
            who = f"any {need.count} people" if many else "anyone"
            who += " but its subject or agent"
        else:
            who = f"{need.count} reviewers who match {names}" if many else f"a reviewer who matches {names}"
        token = f", with a token from {need.issuer}" if need.issuer else ""
        parts.append(who + token + (f" for which {' '.join(need.when.split())}" if need.when else ""))
    shared = any(need.count for need in needs)
    return ("; and also " if shared else ", who must also be ").join(dict.fromkeys(parts))


def lasting_name(agent: str) -> str:
    """An agent without a name gets a random id at each start, so all such agents count as one."""
    return "(unnamed)" if _RANDOM_ID.fullmatch(agent) else agent


def is_same_agent(asked: str, acting: str) -> bool:
    return lasting_name(asked) == lasting_name(acting)


def _unmet(need: Need, review: Review) -> Refusal | None:
    if need.reviewers is not None and not any(fnmatchcase(review.reviewer or "", each) for each in need.reviewers):
        return refusals.NOT_A_REVIEWER
    if need.issuer and (review.issuer, review.assurance) != (need.issuer, "verified"):
        return refusals.not_verified(need.issuer)
    return refusals.CONDITION_UNMET if need.when and need.when not in review.met else None
