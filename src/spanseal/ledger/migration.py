"""Brings a ledger of an earlier version up to date. It changes no event, and signs nothing."""

from itertools import islice
from typing import Any

from spanseal.ledger.database import Database
from spanseal.ledger.keyring import Secret
from spanseal.ledger.records import Filter, Records
from spanseal.ledger.schema import LEDGER_VERSION, VERSION_2, VERSION_3, version_of
from spanseal.ledger.state import budgets

_PAGE_ROWS = 1000
# A role that may not change or delete events may not do that to these.
_IN_PLACE_OF_EVENTS = ("archives", "archived", "archived_leaves")


def upgrade(database: Database[Any], secret: Secret) -> None:
    """Runs inside the caller's write transaction, so a kill leaves the ledger as it was."""
    before = database.tables()
    if version_of(database) == 1:
        before.remove("history")  # Version 1 only ever added to it, so its rights are renewed too.
        _to_version_2(database)
    database.create(VERSION_3)
    budgets.hide_subjects(database, secret)
    added = database.tables() - before
    database.carry_grants({table: "events" if table in _IN_PLACE_OF_EVENTS else "budgets" for table in added})
    database.run("UPDATE ledger SET version = ?", LEDGER_VERSION)


def _to_version_2(database: Database[Any]) -> None:
    database.create(VERSION_2)
    calls = Records(database, version=1).entries(Filter(kind="tool"))
    while page := list(islice(calls, _PAGE_ROWS)):
        database.run_many(
            "UPDATE decisions SET rule_id = ?, reviewer = ?, would_have = ? WHERE seq = ?",
            [(entry.rule_id, entry.reviewer, entry.would_have, entry.seq) for entry in page],
        )
