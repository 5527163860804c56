"""Judges calls by the gate's own rules, with no ledger. They are one run of one subject, at one moment."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from typing import Any

import msgspec

from spanseal.context import blocking
from spanseal.evidence.canonical import Value
from spanseal.evidence.clock import Clock
from spanseal.evidence.refusals import Refusal
from spanseal.evidence.terms import lasting_name
from spanseal.gate.admit import Budget, Caller, Refuse, State, admit, attempt_of
from spanseal.policy import results
from spanseal.policy.combined import Policies
from spanseal.policy.facts import lessons, vouchings
from spanseal.policy.protocol import Call, Charge, Ruling
from spanseal.policy.vouching import Vouched, forms, phrases
from spanseal.protocol.messages import Authorize, Definition
from spanseal.protocol.readings import readings


class Totals:
    """What calls have taken from the limits of one workspace. They must come in the order of their times."""

    def __init__(self) -> None:
        self._used = defaultdict[object, Decimal](Decimal)
        self._leaving = defaultdict[object, deque[tuple[datetime, Decimal]]](deque)

    def room(self, charge: Charge, call: Call, run: str) -> Decimal | None:
        if charge.limit.per == "agent" and not call.agent:
            return None
        leaving = self._leaving[total := _total_of(charge, call, run)]
        while leaving and leaving[0][0] <= call.now:
            self._used[total] -= leaving.popleft()[1]
        return charge.limit.max - self._used[total]

    def add(self, charge: Charge, call: Call, run: str) -> None:
        self._used[total := _total_of(charge, call, run)] += charge.amount
        if window := charge.limit.window:
            self._leaving[total].append((call.now + window, charge.amount))


class Rehearsal:
    def __init__(
        self,
        policies: Policies,
        setting: Call,
        request: str = "",
        vouched: Iterable[object] = (),
        *,
        totals: Totals | None = None,
        run: str = "",
    ) -> None:
        """`setting` has all that the calls share, and the history, marks and facts from before the first.

        `request` is what the user wrote, and `vouched` are values that count as vouched for already.
        """
        self._policies = policies
        self._vouched = forms(list(vouched)) | phrases(request if policies.user_vouches else "")
        self._setting = replace(setting, vouched=Vouched(frozenset(self._vouched).__contains__))
        self.calls: list[Call] = []  # Each as it was judged.
        self._totals, self._run = totals or Totals(), run

    def decide(self, tool: str, args: dict[str, Any], server: str = "") -> Ruling:
        call = replace(self._setting, tool=tool, args=args, server=server)
        self.calls.append(call)
        ruling = blocking(self._policies.rule(call))
        if isinstance(ruling, Refusal):
            raise ruling.error(tool, None)
        request = Authorize(
            id="", tool=Definition(name=tool), arguments=Value(args), subject=call.subject, agent=call.agent
        )
        budgets = [Budget(each.limit, each.amount, self._totals.room(each, call, self._run)) for each in ruling.charges]
        outcome = admit(
            attempt_of(request, Caller(), ruling, self._policies), State(clock=Clock.at(call.now), budgets=budgets)
        )
        if not isinstance(outcome, Refuse) or ruling.effect == "deny":
            return ruling
        return replace(ruling, effect="deny", rule_id=str(outcome.refusal.rule_id), reason=outcome.refusal.reason)

    def run(self, tool: str, args: dict[str, Any], *result: object, server: str = "") -> Ruling:
        """Unless it is denied, the call runs, as if approved. Without a `result` it teaches nothing."""
        if (ruling := self.decide(tool, args, server)).effect == "deny":
            return ruling
        for charge in ruling.charges:
            self._totals.add(charge, self._setting, self._run)
        call = replace(self._setting, tool=tool, args=args, server=server)
        screened = self.screen(tool, args, *result, server=server)
        trusted = () if screened.withheld else self._policies.vouchers
        for vouching in vouchings(trusted, call, readings(result[0])) if result else ():
            self._vouched |= vouching.forms
        vouched, marks = Vouched(frozenset(self._vouched).__contains__), tuple(sorted({*call.marks, *screened.marks}))
        facts = {fact: dict(known or {}) for fact, known in call.facts.items()}
        for fact, key, value, _ in lessons(self._policies.facts, call, readings(result[0])) if result else ():
            facts[fact] = {other: known for other, known in facts.get(fact, {}).items() if other != key}
            if key is not None and value is not None:
                facts[fact][key] = msgspec.msgpack.decode(value)
        self._setting = replace(
            call, history=tuple(sorted({*call.history, tool})), facts=facts, marks=marks, vouched=vouched
        )
        return ruling

    def screen(self, tool: str, args: dict[str, Any], *result: object, server: str = "") -> results.Screened:
        """What the rules on results make of one."""
        call, rules = replace(self._setting, tool=tool, args=args, server=server), self._policies.results
        due = results.due(rules, call)
        return results.screen(rules, due, call, list(readings(result[0])), result[0]) if result else results.unseen(due)


def _total_of(charge: Charge, call: Call, run: str) -> object:
    agent = call.agent and lasting_name(call.agent)
    owner = {"run": run, "subject": call.subject, "agent": agent, "workspace": ""}[charge.limit.per]
    return charge.limit.policy_id, charge.limit.id, charge.limit.by, owner
