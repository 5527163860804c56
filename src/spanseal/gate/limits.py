"""Finds the running total behind each limit, and adds to it."""

import hashlib
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from decimal import Decimal

from msgspec import Struct

from spanseal.evidence.clock import Clock
from spanseal.evidence.events import timestamp
from spanseal.evidence.terms import lasting_name
from spanseal.gate.admit import Budget, fits
from spanseal.ledger.keyring import Secret
from spanseal.ledger.state import budgets, history, paused
from spanseal.ledger.state.budgets import EXACT
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Query
from spanseal.policy.protocol import Charge, Limit, PolicySettings, Price

_MAX_AMOUNTS_FORESEEN = 1000  # A denial that needs more than these to leave the window gives no time.


class Account(Struct, frozen=True):
    """Whose budgets a call draws on."""

    workspace_id: str
    subject: str | None
    run_id: str | None
    agent: str | None = None


class Share(Struct, frozen=True):
    """What one call takes from one limit."""

    budget: str
    amount: Decimal
    window: timedelta | None
    lasts: timedelta | None
    call: str  # A digest, by which the same call finds the share again after a pause.

    def move(self, tx: Transaction, at: Clock, *, back: bool) -> None:
        """Takes it, or gives it `back`, as of the moment `at` which it was first taken."""
        before, amount = budgets.total(tx, self.budget, self.window), self.amount.copy_negate() if back else self.amount
        budgets.add(tx, self.budget, before, amount, at, self.lasts, sliding=bool(self.window))

    def hold(self, tx: Transaction, at: Clock) -> None:
        """A paused call keeps its share, since its tool may have acted. The next such call takes it over."""
        paused.hold(tx, self.call, timestamp(at.latest), timestamp(at.latest + (self.window or history.RUN_LIFETIME)))


def shares(secret: Secret, account: Account, tool: str, arguments: bytes, charges: Iterable[Charge]) -> Iterator[Share]:
    call = None
    for limit, amount in ((each.limit, each.amount) for each in charges):
        if amount and limit.covers(account.subject) and (key := _key(secret, limit, account)):
            call = call or hashlib.sha256(arguments).hexdigest()
            digest = secret.derive(f"paused/{(key, account.subject, str(amount), tool, call)!r}").hex()[:32]
            yield Share(key, amount, limit.window, _lasts(limit), digest)


def lend(tx: Transaction, wanted: Iterable[Share]) -> list[tuple[Share, str]]:
    """Takes the shares that a paused call holds out of their totals, while the same call is judged. Then `settle`."""
    lent = [(share, at) for share in wanted if (at := paused.held_since(tx, share.call, tx.now))]
    for share, at in lent:
        share.move(tx, Clock.at(datetime.fromisoformat(at)), back=True)
    return lent


def settle(tx: Transaction, lent: Iterable[tuple[Share, str]], *, taken_over: bool) -> None:
    for share, at in lent:
        if taken_over:
            paused.release(tx, share.call, at)
        else:
            share.move(tx, Clock.at(datetime.fromisoformat(at)), back=False)


def ahead(secret: Secret, account: Account, wanted: Iterable[Limit]) -> list[Query]:
    """What `look` asks for these limits."""
    return [query for limit in wanted if (key := _key(secret, limit, account)) for query in budgets.ahead(key)]


def look(tx: Transaction, account: Account, charges: Iterable[Charge], meters: Iterable[Limit]) -> list[Budget]:
    wanted = [(charge.limit, charge.amount) for charge in charges]
    running = ((meter, None) for meter in meters if meter.covers(account.subject))
    return [_look(tx, account, limit, amount) for limit, amount in (*wanted, *running)]


def spend(tx: Transaction, account: Account, looked_at: Iterable[Budget]) -> None:
    """Takes each budget's amount. Nothing may have changed them since `look`."""
    for budget in looked_at:
        limit, key = budget.limit, _key(tx.secret, budget.limit, account)
        if key and budget.amount and budget.room is not None and limit.covers(account.subject):
            before = EXACT.subtract(limit.max, budget.room)
            budgets.add(tx, key, before, budget.amount, tx.clock, _lasts(limit), sliding=bool(limit.window))


def charge(tx: Transaction, account: Account, charges: Iterable[Charge]) -> None:
    """For what has already been used, whether or not there was room."""
    for each in charges:
        if key := _key(tx.secret, each.limit, account):
            room = EXACT.subtract(each.limit.max, budgets.total(tx, key, each.limit.window))
            spend(tx, account, [Budget(each.limit, each.amount, room)])


def usage_charges(settings: PolicySettings, price: Price | None, input_tokens: int, output_tokens: int) -> list[Charge]:
    amounts = {"tokens": Decimal(input_tokens + output_tokens)}
    if price:
        per_million = EXACT.fma(price.input, input_tokens, EXACT.multiply(price.output, output_tokens))
        amounts["cost"] = per_million.scaleb(-6, EXACT)
    return [Charge(meter, amounts[meter.measure]) for meter in settings.meters if meter.measure in amounts]


def _look(tx: Transaction, account: Account, limit: Limit, amount: Decimal | None) -> Budget:
    if (key := _key(tx.secret, limit, account)) is None:
        return Budget(limit, amount, None)
    room = EXACT.subtract(limit.max, budgets.total(tx, key, limit.window))
    if fits(amount, room) or not limit.window:
        return Budget(limit, amount, room)
    later = room
    for moment, leaving in budgets.amounts_leaving(tx, key, _MAX_AMOUNTS_FORESEEN):
        if fits(amount, later := EXACT.add(later, leaving)):
            frees_at = min(datetime.fromisoformat(moment), tx.clock.now + limit.window)  # It may be dated ahead.
            return Budget(limit, amount, room, timestamp(frees_at + timedelta(seconds=1)))
    return Budget(limit, amount, room)


def _lasts(limit: Limit) -> timedelta | None:
    return limit.window or (history.RUN_LIFETIME if limit.per == "run" else None)


def _key(secret: Secret, limit: Limit, account: Account) -> str | None:
    """None when the account lacks what the limit needs."""
    owner = {"run": account.run_id, "subject": account.subject, "agent": account.agent, "workspace": ""}[limit.per]
    if owner is None or (limit.subjects and account.subject is None):
        return None
    return key_of(limit, account.workspace_id, lasting_name(owner) if limit.per == "agent" else owner).stored(secret)


def key_of(limit: Limit, workspace_id: str, owner: str) -> budgets.Key:
    window = limit.window.total_seconds() if limit.window else None
    return budgets.Key(workspace_id, limit.policy_id, limit.id, limit.measure, window, limit.per, owner, limit.by)
