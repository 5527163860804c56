"""Judges calls as the gate would, with no ledger. They are one run of one subject, at one moment."""

from collections import defaultdict
from dataclasses import replace
from decimal import Decimal
from typing import Any

import msgspec

from spanseal.evidence import refusals
from spanseal.evidence.canonical import is_finite
from spanseal.policy.combined import Policies, strictest
from spanseal.policy.facts import lessons
from spanseal.policy.protocol import Call, Charge, Ruling


class Rehearsal:
    def __init__(self, policies: Policies, setting: Call) -> None:
        """`setting` has all that the calls share, and the history and facts from before the first."""
        self._policies = policies
        self._setting = setting
        self.calls: list[Call] = []  # Each as it was judged.
        self._totals = defaultdict[tuple[str, str, str | None], Decimal](Decimal)

    def decide(self, tool: str, args: dict[str, Any]) -> Ruling:
        call = replace(self._setting, tool=tool, args=args)
        self.calls.append(call)
        ruling = strictest([file.decide(call) for file in self._policies.files])
        if ruling.effect != "deny" and not is_finite(args):
            refusal = refusals.NOT_A_NUMBER
        elif over := [each.limit for each in ruling.charges if self._total_with(each) > each.limit.max]:
            refusal = refusals.limit_reached(over[0].id, over[0].reason)
        else:
            return ruling
        return replace(ruling, effect="deny", rule_id=str(refusal.rule_id), reason=refusal.reason)

    def run(self, tool: str, args: dict[str, Any], *result: object) -> Ruling:
        """Unless it is denied, the call runs, as if approved. Without a `result` it teaches nothing."""
        if (ruling := self.decide(tool, args)).effect == "deny":
            return ruling
        for charge in ruling.charges:
            self._totals[_total_of(charge)] = self._total_with(charge)
        call = replace(self._setting, tool=tool, args=args)
        facts = {fact: dict(known or {}) for fact, known in call.facts.items()}
        for fact, key, value, _ in lessons(self._policies.facts, call, result[0]) if result else ():
            facts.setdefault(fact, {}).pop(key, None)
            if value is not None:
                facts[fact][key] = msgspec.msgpack.decode(value)
        self._setting = replace(call, history=tuple(sorted({*call.history, tool})), facts=facts)
        return ruling

    def _total_with(self, charge: Charge) -> Decimal:
        return self._totals[_total_of(charge)] + charge.amount


def _total_of(charge: Charge) -> tuple[str, str, str | None]:
    return charge.limit.policy_id, charge.limit.id, charge.limit.by
