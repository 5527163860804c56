"""What is in force in a ledger: halts, policies, budgets, waiting calls and witnesses."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.trust import Trust
from spanseal.audit.witnesses.checking import require_held
from spanseal.errors import Invalid, LedgerUnavailable, PolicyError
from spanseal.evidence.canonical import Json
from spanseal.evidence.events import timestamp
from spanseal.gate.limits import key_of
from spanseal.ledger.heads import Heads, Note
from spanseal.ledger.keyring import Keyring, Secret
from spanseal.ledger.location import Location
from spanseal.ledger.records import Records
from spanseal.ledger.state import approvals, budgets, halts, policies, witnessed
from spanseal.policy.loader import load_policy
from spanseal.replay import is_replay

FULLEST_TOTALS_SHOWN = 5  # Of each limit.

_NO_KEYS = "Without the keys folder, this cannot tell whether the ledger was restored from a backup."

Wanted = Callable[[str], bool]


def status_of(location: Location, trust: Trust, workspace: str | None) -> Json:
    """Without a `workspace`, of all but those of replays."""

    def wanted(name: str) -> bool:
        return name == workspace if workspace else not is_replay(name)

    heads = Heads(location, location.keys) if location.keys and location.keys.is_dir() else None
    notes = heads.unseen() if heads else set()  # Before the ledger is read, so that none is newer than it.
    with location.read() as records:
        audit = LedgerAudit(records, trust)
        records.require_workspace(workspace)
        return {
            "events": audit.head.size,
            "ledger_version": records.version,
            "signer_checked": trust.checked,
            "halts": _halts(audit, workspace),
            "policies": _policies(audit, wanted),
            "budgets": _budgets(records, _secret(location), wanted),
            "approvals": _approvals(records, workspace),
            "witnessed": _witnessed(audit),
            "gone_back": _gone_back(heads, notes, audit),
            "cannot_detect": heads.blind_spot() if heads else _NO_KEYS,
        }


def _gone_back(heads: Heads | None, notes: set[Note], audit: LedgerAudit) -> str | None:
    restore = audit.records.last_restore()
    generation = audit.by_id(restore.decision_id).decision.action["generation"] if restore else 0
    try:
        if heads:
            heads.require(notes, audit.records, audit.head, generation)
    except LedgerUnavailable as error:
        return str(error)
    return None


def _halts(audit: LedgerAudit, workspace: str | None) -> list[Json]:
    found, now = [], timestamp(audit.records.database.now())
    for halt_id in halts.ids(audit.records, now):
        decision = audit.by_id(halt_id).decision if audit.records.find(halt_id) else None
        if decision is None or (halt := decision.halt) is None:
            raise Invalid(f"The halt {halt_id} is missing.")
        if not halt.is_over(now) and (workspace is None or halt.workspace in (None, workspace)):
            made = {"decision_id": halt_id, "since": decision.opening.occurred_at, "by": decision.opening.actor.id}
            found.append(made | msgspec.structs.asdict(halt))
    return found


def _policies(audit: LedgerAudit, wanted: Wanted) -> list[Json]:
    rows = (row for row in policies.in_force(audit.records) if wanted(row.workspace_id))
    return [policies.Change.of(audit.by_id(row.decision_id).decision)._asdict() for row in rows]


def _secret(location: Location) -> Secret | None:
    with suppress(LedgerUnavailable):
        return Keyring(location.keys).secret() if location.keys else None
    return None


def _budgets(records: Records, secret: Secret | None, wanted: Wanted) -> list[Json]:
    """The limits of the policies in force that outlast a run, each with its fullest totals."""
    limits = {}
    for row in policies.in_force(records):
        if wanted(row.workspace_id) and (text := policies.text(records, row.sha256)):
            with suppress(PolicyError):  # A later release put it in force.
                file = load_policy(row.name, text)
                maxima = [(each.limit, each.max.source if each.max else None) for each in file.limits]
                for limit, computed in (*maxima, *((meter, None) for meter in file.settings.meters)):
                    if limit.per != "run":
                        limits[key_of(limit, row.workspace_id, "")] = computed or _plain(limit.max)
    counts, fullest = Counter[budgets.Key](), defaultdict[budgets.Key, list[tuple[Any, budgets.Key]]](list)
    for key, used in budgets.totals(records, secret, timestamp(records.database.now())) if limits else ():
        if (limit_key := key._replace(owner="", by=None)) in limits and used != 0:
            counts[limit_key] += 1
            if used is not None:
                both = sorted([*fullest[limit_key], (used, key)], key=lambda total: -total[0])
                fullest[limit_key] = both[:FULLEST_TOTALS_SHOWN]
    hidden = {key.owner for totals in fullest.values() for _, key in totals if key.per == "subject"}
    subjects = records.values_of("subject") if hidden else ()
    names = {digest: each for each in subjects if secret and (digest := budgets.subject_digest(secret, each)) in hidden}
    return [
        {name: value for name, value in key._asdict().items() if name not in ("owner", "by")}
        | {
            "max": most,
            "totals": counts[key],
            "fullest": [
                (
                    {"subject": None, "agent": k.owner}
                    if k.per == "agent"
                    else {"subject": names.get(k.owner, k.owner) or None}
                )
                | {"by": k.by, "used": _plain(used)}
                for used, k in fullest[key]
            ],
        }
        for key, most in limits.items()
    ]


def _plain(amount: Decimal) -> str:
    return f"{amount.normalize(budgets.EXACT):f}"


def _approvals(records: Records, workspace: str | None) -> Json:
    waiting = approvals.waiting(records, workspace)
    return {"waiting": len(waiting), "next_expiry": waiting[0][1] if waiting else None}


def _witnessed(audit: LedgerAudit) -> list[Json]:
    """A time stamp has no witness's name."""
    if newest := witnessed.latest(audit.records):
        require_held(audit, newest)
    return [
        {"witness": signer.rpartition("+")[0] or None, "size": size, "behind": audit.head.size - size, "stored_at": at}
        for signer, (size, at) in sorted(witnessed.reach(audit.records).items())
    ]
