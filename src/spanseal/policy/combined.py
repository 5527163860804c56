"""A bridge's policies as one: the strictest ruling wins, and all limits apply."""

import inspect
import logging
import re
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import NamedTuple

from spanseal.errors import PolicyError
from spanseal.evidence import refusals
from spanseal.evidence.refusals import Refusal
from spanseal.policy.patterns import Patterns
from spanseal.policy.protocol import Call, Limit, Policy, PolicySettings, Ruling, Undecided
from spanseal.policy.rules import DEFAULT_RULE_ID, MAX_REMEMBERED_TOOLS, PolicyFile, joined

_STRICTEST_FIRST = ("deny", "ask", "allow")
_BETWEEN_QUOTES = re.compile(r"""(?<=['"])[^'"]+(?=['"])""")
_NO_OPINION = Ruling("deny", DEFAULT_RULE_ID, "No policy has a ruling on this call.", "spanseal")

log = logging.getLogger("spanseal")


class Reads(NamedTuple):
    """What must be recalled from the ledger before a call can be judged."""

    history: bool
    facts: frozenset[str]
    keys: Mapping[str, frozenset[str | int]] = {}  # For each of those facts that is not needed whole.
    marks: bool = False
    vouched: bool = False


class Policies:
    """One whole version. A reload makes a new one."""

    def __init__(self, members: Sequence[Policy], *, listed: bool = False) -> None:
        """Raises `PolicyError` if the files contradict each other. Only `listed` policies may have no opinion."""
        self.members = members
        self.listed = listed
        self._logged: set[str] = set()
        self.files = [member for member in members if isinstance(member, PolicyFile)]
        ids = [file.id for file in self.files]
        # In the record of changes, files that share an id are told apart by a number.
        self.names = [f"{id_}#{ids[:n].count(id_) + 1}" if id_ in ids[:n] else id_ for n, id_ in enumerate(ids)]
        self.facts = list({fact.id: fact for file in self.files for fact in file.facts}.values())
        self.vouchers = [voucher for file in self.files for voucher in file.vouchers]
        # For how long the user's own words vouch, if they do.
        self.user_vouches = min((each.expires for each in self.vouchers if each.values is None), default=None)
        self.results = [rule for file in self.files for rule in file.results]
        self.marks = frozenset(rule.mark for rule in self.results if rule.mark)
        self.limits = [limit for f in self.files for limit in (*f.settings.meters, *(on.limit for on in f.limits))]
        self.settings = _merged(self.files, self.limits)
        self._has_code = any(getattr(each, "remembers", True) for each in members if not isinstance(each, PolicyFile))

    @cached_property
    def reads(self) -> Callable[[str], Reads]:
        return lru_cache(MAX_REMEMBERED_TOOLS)(self._reads)

    def _reads(self, tool: str) -> Reads:
        if self._has_code:  # Nobody can tell what that reads.
            return Reads(True, frozenset(fact.id for fact in self.facts), {}, bool(self.marks), bool(self.vouchers))
        parts = [file.for_tool(tool) for file in self.files]
        facts = frozenset(fact for part in parts for fact in part.facts)
        by_key = facts.difference(*(part.whole_facts for part in parts))
        names = frozenset[str]().union(*(part.reads for part in parts))
        keys = dict.fromkeys(by_key, frozenset[str | int]())
        return Reads("history" in names, facts, keys, "marks" in names, "vouched" in names)

    @cached_property
    def learns_from(self) -> Patterns:
        """The tools whose results teach a fact, or vouch for values."""
        vouching = (tool for each in self.vouchers for tool in each.tools.texts)
        return Patterns([*(tool for fact in self.facts for tool in fact.suppliers), *vouching])

    def shell_arguments(self, tool: str) -> set[str]:
        return {name for file in self.files for name in file.for_tool(tool).shell_arguments}

    def needs_run(self, tool: str) -> bool:
        """Whether a file reads `history` for this tool, or looks for the tool there. Outside a run there is none.

        The same goes for `marks`.
        """
        if self.reads_marks and (
            any("marks" in file.for_tool(tool).reads for file in self.files)
            or any(rule.mark and rule.selector.covers(tool) for rule in self.results)
        ):
            return True
        return tool in self._named_in_history or any("history" in file.for_tool(tool).reads for file in self.files)

    def looks_for_facts(self, tool: str, by_key: Collection[str]) -> bool:
        """Whether a fact could have stopped a call for which keys were looked up in the facts `by_key`."""
        parts = [file.for_tool(tool) for file in self.files]
        rules = (rule.selector for part in parts for rule in part.rules if rule.effect != "allow")
        selectors = (*rules, *(limit.selector for part in parts for limit in part.limits))
        conditions = (each.when for each in selectors if each.when)
        return any(each.facts is None or each.whole_facts or not each.facts.isdisjoint(by_key) for each in conditions)

    @cached_property
    def reads_history(self) -> bool:
        return self._has_code or self.reads_marks or any("history" in file.reads for file in self.files)

    @cached_property
    def reads_marks(self) -> bool:
        return any("marks" in file.reads for file in self.files)

    @cached_property
    def _named_in_history(self) -> frozenset[str]:
        conditions = (each.when for file in self.files for each in file.selectors if each.when)
        sources = (condition.source for condition in conditions if "history" in condition.reads)
        return frozenset(text for source in sources for text in _BETWEEN_QUOTES.findall(source))

    async def rule(
        self, call: Call, under_way: Collection[str] = (), assumed: Collection[str] = ()
    ) -> Ruling | Refusal:
        """`under_way` are the tools of calls that were admitted and may yet start, or not.

        The call is judged with none, each and all of them in its history, so they can only make the ruling stricter.
        So it is with the marks that are only `assumed`.
        """
        try:
            ruling = await self._rule(call)
            if under_way or assumed:
                calls = (
                    replace(call, history=tools, marks=marks)
                    for tools in _guesses(call.history, under_way)
                    for marks in _guesses(call.marks, assumed)
                )
                ruling = strictest([ruling, *[await self._rule(each) for each in islice(calls, 1, None)]])
            return ruling.or_else_for(self.settings.reviewers)
        except Undecided as error:
            return refusals.policy_failed(str(error))
        except Exception as error:  # Its text could quote the arguments.
            failure = f"The policy failed with {type(error).__name__}."
            frames = traceback.walk_tb(error.__traceback__)
            places = "".join(
                f"\n  {frame.f_code.co_filename}:{line}" for frame, line in frames if frame.f_globals is not globals()
            )
            if failure + places not in self._logged:
                self._logged.add(failure + places)
                log.error("%s%s", failure, places)
            return refusals.policy_failed(failure)

    async def _rule(self, call: Call) -> Ruling:
        rulings = []
        for member in self.members:
            decided = member.decide(call)
            ruling = await decided if type(decided) is not Ruling and inspect.isawaitable(decided) else decided
            if isinstance(ruling, Ruling):
                rulings.append(ruling)
            elif ruling is not None or not self.listed:
                raise Undecided(f"The policy failed: it returned {type(ruling).__name__}, not a Ruling.")
        return strictest(rulings or [_NO_OPINION])


def _guesses(known: tuple[str, ...], possible: Collection[str]) -> list[tuple[str, ...]]:
    maybe = sorted(set(possible) - set(known))
    added = [*([each] for each in maybe), *([maybe] if len(maybe) > 1 else [])]
    return [known, *(tuple(sorted((*known, *more))) for more in added)]


def strictest(rulings: Sequence[Ruling]) -> Ruling:
    """The first of the strictest, with the demands of all that ask and the charges of all."""
    if len(rulings) == 1:
        return rulings[0]
    first = min(rulings, key=lambda ruling: _STRICTEST_FIRST.index(ruling.effect))
    others = tuple(other_matches(str(first.rule_id), rulings))
    if first.effect == "deny":
        return replace(first, also_matched=others)
    # Where a limit is charged under several guesses at the history, the one with the least room counts.
    charges = sorted((each for ruling in rulings for each in ruling.charges), key=lambda c: c.amount - c.limit.max)
    by_total = {(each.limit.policy_id, each.limit.id, each.limit.by): each for each in charges}
    asking = [ruling for ruling in rulings if ruling.effect == "ask"]
    return replace(
        first,
        reason=joined(ruling.reason for ruling in asking or [first]),
        charges=tuple(by_total[key] for key in sorted(by_total, key=str)),
        needs=tuple(dict.fromkeys(need for ruling in asking for need in ruling.all_needs)),
        expires=min(ruling.expires for ruling in asking or [first]),
        also_matched=others,
        unvouched=tuple(sorted({name for ruling in asking for name in ruling.unvouched})),
    )


def other_matches(rule_id: str | None, rulings: Sequence[Ruling]) -> list[str]:
    """The rules behind these rulings, but for `rule_id`. A default is no rule."""
    names = {str(name) for ruling in rulings for name in (ruling.rule_id, *ruling.also_matched)}
    return sorted(names - {rule_id, DEFAULT_RULE_ID})


def _merged(files: Sequence[PolicyFile], limits: Sequence[Limit]) -> PolicySettings:
    each = [file.settings for file in files]
    names = Counter(f"the limit `{limit.id}` under the policy id `{limit.policy_id}`" for limit in limits)
    names.update(f"the result rule `{r.id}` under the policy id `{r.policy_id}`" for f in files for r in f.results)
    facts = {(f.id, f.suppliers, f.key.source, f.value.source, f.expires) for file in files for f in file.facts}
    names.update(f"the fact `{fact_id}` in different ways" for fact_id, *_ in facts)
    names.update(f"a price for `{model}`" for model, _ in {item for one in each for item in one.prices.items()})
    names.update("an `identity`" for _ in {one.identity for one in each if one.identity})
    names.update("a `subject_identity`" for _ in {one.subject_identity for one in each if one.subject_identity})
    for name in (name for name, count in names.items() if count > 1):
        raise PolicyError(f"Two of the policy files declare {name}. Keep it in one of them, or rename it.")
    reviewers = next((one.identity for one in each if one.identity), None)
    subjects = next((one.subject_identity for one in each if one.subject_identity), None)
    if reviewers and subjects:
        if reviewers.audience == subjects.audience:
            raise PolicyError("`subject_identity` needs an audience of its own, or a user's token could approve calls.")
        reviewers = replace(reviewers, other_audience=subjects.audience)
        subjects = replace(subjects, other_audience=reviewers.audience)
    return PolicySettings(
        meters=tuple(meter for one in each for meter in one.meters),
        prices={model: price for one in each for model, price in one.prices.items()},
        pins=max((one.pins for one in each), key=("off", "mcp", "all").index, default="off"),
        hosted_tools="deny" if any(one.hosted_tools == "deny" for one in each) else "record",
        identity=reviewers,
        subject_identity=subjects,
        reviewers=tuple(dict.fromkeys(patterns for one in each for patterns in one.reviewers)),
        retain=tuple(kept for one in each for kept in one.retain),
        warrants=tuple(wanted for one in each for wanted in one.warrants),
        fixed_time=next((one.fixed_time for one in each if one.fixed_time), None),
    )
