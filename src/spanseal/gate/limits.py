"""Finds the running total behind each limit, and adds to it."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from decimal import Decimal

from msgspec import Struct

from spanseal.evidence import refusals
from spanseal.evidence.clock import Clock
from spanseal.evidence.events import timestamp
from spanseal.evidence.refusals import Refusal
from spanseal.gate.admit import Budget, fits
from spanseal.ledger.keyring import Secret
from spanseal.ledger.state import budgets
from spanseal.ledger.state.budgets import EXACT
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Query
from spanseal.policy.protocol import Charge, Limit, PolicySettings, Price

# Nothing tells the ledger that a crashed run has ended, so a run's budget goes this long after its last use.
RUN_BUDGET_LIFETIME = timedelta(days=7)
_MAX_AMOUNTS_FORESEEN = 1000  # A denial that needs more than these to leave the window gives no time.


class Account(Struct, frozen=True):
    """Whose budgets a call draws on."""

    workspace_id: str
    subject: str | None
    run_id: str | None


def ahead(secret: Secret, account: Account, wanted: Iterable[Limit]) -> list[Query]:
    """What `look` asks for these limits."""
    return [query for limit in wanted if (key := _key(secret, limit, account)) for query in budgets.ahead(key)]


def look(tx: Transaction, account: Account, charges: Iterable[Charge], meters: Iterable[Limit]) -> list[Budget]:
    wanted = [(charge.limit, charge.amount) for charge in charges]
    running = ((meter, None) for meter in meters if meter.covers(account.subject))
    return [_look(tx, account, limit, amount) for limit, amount in (*wanted, *running)]


def spend(tx: Transaction, account: Account, looked_at: Iterable[Budget], at: Clock | None = None) -> None:
    """Takes each budget's amount. Nothing may have changed them since `look`."""
    for budget in looked_at:
        limit, key = budget.limit, _key(tx.secret, budget.limit, account)
        if key and budget.amount and budget.room is not None and limit.covers(account.subject):
            lasts = limit.window or (RUN_BUDGET_LIFETIME if limit.per == "run" else None)
            before = EXACT.subtract(limit.max, budget.room)
            budgets.add(tx, key, before, budget.amount, at or tx.clock, lasts, sliding=bool(limit.window))


def charge(tx: Transaction, account: Account, charges: Iterable[Charge], at: Clock | None = None) -> None:
    """For what has already been used, whether or not there was room. A negative amount gives back one taken `at`."""
    for each in charges:
        if key := _key(tx.secret, each.limit, account):
            room = EXACT.subtract(each.limit.max, budgets.total(tx, key, each.limit.window))
            spend(tx, account, [Budget(each.limit, each.amount, room)], at)


def unpriced(settings: PolicySettings, account: Account, model: str | None) -> Refusal | None:
    for meter in settings.meters:
        if meter.measure == "cost" and meter.covers(account.subject) and not settings.price_of(model):
            return refusals.unpriced(meter.id, model)
    return None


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


def _key(secret: Secret, limit: Limit, account: Account) -> str | None:
    """None when the account lacks what the limit needs."""
    owner = {"run": account.run_id, "subject": account.subject, "workspace": ""}[limit.per]
    if owner is None or (limit.subjects and account.subject is None):
        return None
    return key_of(limit, account.workspace_id, owner).stored(secret)


def key_of(limit: Limit, workspace_id: str, owner: str) -> budgets.Key:
    window = limit.window.total_seconds() if limit.window else None
    return budgets.Key(workspace_id, limit.policy_id, limit.id, limit.measure, window, limit.per, owner, limit.by)
