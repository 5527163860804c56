"""Lets a call that its tool paused, and the same call when it is resumed, take one share of each limit.

A paused call keeps its share, since its tool may have acted before the pause. The next such call takes it over.
"""

import hashlib
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from spanseal.evidence.clock import Clock
from spanseal.evidence.events import timestamp
from spanseal.gate import limits
from spanseal.ledger.keyring import Secret
from spanseal.ledger.state import paused
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Query
from spanseal.policy.protocol import Charge

Lent = list[tuple[str, str]]  # Each share, and when it was charged.


class Shares(NamedTuple):
    """What one call takes from its limits."""

    account: limits.Account
    charges: dict[str, Charge]

    @classmethod
    def of(
        cls, secret: Secret, account: limits.Account, tool: str, arguments: bytes | None, charges: Iterable[Charge]
    ) -> "Shares":
        def share(charge: Charge) -> str:
            run = account.run_id if charge.limit.per == "run" else None
            total = limits.key_of(charge.limit, account.workspace_id, repr((account.subject, run)))
            call = hashlib.sha256(arguments or b"").hexdigest()
            return secret.derive(f"paused/{(*total, str(charge.amount), tool, call)!r}").hex()[:32]

        return cls(account, {share(charge): charge for charge in charges})

    def ahead(self) -> list[Query]:
        return [paused.ahead(share) for share in self.charges]

    def hold(self, tx: Transaction, charged_at: Clock) -> None:
        for share, charge in self.charges.items():
            until = charged_at.latest + (charge.limit.window or limits.RUN_BUDGET_LIFETIME)
            paused.hold(tx, share, timestamp(charged_at.latest), timestamp(until))

    def lend(self, tx: Transaction) -> Lent:
        """Takes the shares of a paused call out of their totals while this one is judged. `settle` must follow."""
        lent = [(share, at) for share in self.charges if (at := paused.held_since(tx, share, tx.now))]
        for share, at in lent:
            limit, amount = self.charges[share].limit, self.charges[share].amount
            limits.charge(tx, self.account, [Charge(limit, amount.copy_negate())], Clock.at(datetime.fromisoformat(at)))
        return lent

    def settle(self, tx: Transaction, lent: Lent, *, taken_over: bool) -> None:
        for share, at in lent:
            if taken_over:
                paused.release(tx, share, at)
            else:
                limits.charge(tx, self.account, [self.charges[share]], Clock.at(datetime.fromisoformat(at)))
