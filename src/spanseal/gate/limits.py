"""Running totals for limits. They change in the transaction whose events explain them."""

import decimal
import json
from collections.abc import Iterable
from datetime import datetime, timedelta
from decimal import Decimal

from spanseal.evidence.events import timestamp
from spanseal.gate.case import Account, Refusal
from spanseal.ledger.transaction import Transaction
from spanseal.policy.patterns import Patterns
from spanseal.policy.protocol import Charge, Limit, PolicySettings, Price

# Nothing tells the ledger that a crashed run has ended, so a run's budget goes this long after its last use.
RUN_BUDGET_LIFETIME = timedelta(days=7)
_EXACT = decimal.Context(prec=1000)


def refusal(tx: Transaction, account: Account, charges: Iterable[Charge], meters: Iterable[Limit]) -> Refusal | None:
    """The first limit that `charges` would pass, or the first meter that has run out."""
    checks = [(charge.limit, charge.amount) for charge in charges]
    for limit, amount in (*checks, *((meter, None) for meter in meters if _covers(meter, account))):
        budget = _budget(limit, account)
        if budget is None:
            lacking = "run" if limit.per == "run" and account.run_id is None else "subject"
            return Refusal("limit", f"The limit {limit.id} needs a {lacking}, and there is none.", limit.id)
        total = _total(tx, budget)
        if total >= limit.max if amount is None else _EXACT.add(total, amount) > limit.max:
            return Refusal("limit", limit.reached, limit.id)
    return None


def spend(tx: Transaction, account: Account, charges: Iterable[Charge], at: datetime) -> None:
    for charge in charges:
        limit, budget = charge.limit, _budget(charge.limit, account)
        if budget is None or not charge.amount or not _covers(limit, account):
            continue
        lifetime = limit.window or (RUN_BUDGET_LIFETIME if limit.per == "run" else None)
        expires_at = timestamp(at + lifetime) if lifetime else None
        total = _EXACT.add(_total(tx, budget), charge.amount)
        tx.database.run(
            "INSERT INTO budgets VALUES (?, ?, ?) ON CONFLICT (budget) DO UPDATE SET total = excluded.total, "
            "expires_at = CASE WHEN budgets.expires_at > excluded.expires_at "
            "THEN budgets.expires_at ELSE excluded.expires_at END",
            *(budget, _hide(tx, budget, total), expires_at),
        )
        if limit.window:
            row = (budget, expires_at, _hide(tx, budget, charge.amount))
            tx.database.run("INSERT INTO spending VALUES (?, ?, ?)", *row)


def give_back(tx: Transaction, account: Account, charges: Iterable[Charge], spent_at: datetime) -> None:
    """Undoes `spend`, for a call that is known not to have run."""
    spend(tx, account, (Charge(charge.limit, charge.amount.copy_negate()) for charge in charges), spent_at)


def sweep(tx: Transaction) -> None:
    """Forgets the amounts whose windows have ended."""
    now = timestamp()
    for (budget,) in tx.database.run("SELECT DISTINCT budget FROM spending WHERE expires_at <= ?", now):
        _total(tx, budget)
    tx.database.run("DELETE FROM budgets WHERE expires_at <= ?", now)


def price_of(policy_settings: PolicySettings, model: str | None) -> Price | None:
    """The longest pattern that matches wins, so that `gpt-4o-mini*` beats `gpt-4o*`."""
    matching = [pattern for pattern in policy_settings.prices if model and model in Patterns([pattern])]
    return policy_settings.prices[max(sorted(matching), key=len)] if matching else None


def unpriced(policy_settings: PolicySettings, account: Account, model: str | None) -> Refusal | None:
    for meter in policy_settings.meters:
        if meter.measure == "cost" and _covers(meter, account) and not price_of(policy_settings, model):
            return Refusal("limit", f"The policy has no price for the model {model or '(unnamed)'}.", meter.id)
    return None


def usage_charges(
    policy_settings: PolicySettings, price: Price | None, input_tokens: int, output_tokens: int
) -> list[Charge]:
    amounts = {"tokens": Decimal(input_tokens + output_tokens)}
    if price:
        amounts["cost"] = _EXACT.fma(price.input, input_tokens, _EXACT.multiply(price.output, output_tokens)).scaleb(
            -6, _EXACT
        )
    return [Charge(meter, amounts[meter.measure]) for meter in policy_settings.meters if meter.measure in amounts]


def _covers(limit: Limit, account: Account) -> bool:
    return limit.subjects is None or account.subject is None or account.subject in limit.subjects


def _budget(limit: Limit, account: Account) -> str | None:
    """None when the account lacks what the limit needs."""
    owner = {"run": account.run_id, "subject": account.subject, "workspace": ""}[limit.per]
    if owner is None or (limit.subjects and account.subject is None):
        return None
    window = limit.window.total_seconds() if limit.window else None
    return json.dumps([account.workspace_id, limit.policy_id, limit.id, limit.measure, window, limit.per, owner])


def _total(tx: Transaction, budget: str) -> Decimal:
    """The total after taking out what has left the window."""
    row = tx.database.one("SELECT total FROM budgets WHERE budget = ?", budget)
    expired = tx.database.run(
        "DELETE FROM spending WHERE budget = ? AND expires_at <= ? RETURNING amount", budget, timestamp()
    )
    if row is None:
        return Decimal(0)
    total = _reveal(tx, budget, row[0])
    for (amount,) in expired:
        total = _EXACT.subtract(total, _reveal(tx, budget, amount))
    if expired:
        tx.database.run("UPDATE budgets SET total = ? WHERE budget = ?", _hide(tx, budget, total), budget)
    return total


def _hide(tx: Transaction, budget: str, amount: Decimal) -> bytes:
    """Amounts come from arguments. The padding keeps their size from showing."""
    return tx.secret.encrypt(budget, str(amount).ljust(40).encode())


def _reveal(tx: Transaction, budget: str, hidden: bytes) -> Decimal:
    return Decimal(tx.secret.decrypt(budget, hidden).decode())
