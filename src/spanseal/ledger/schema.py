"""The ledger's tables. Only `events` and `head` are evidence; the rest is an index or working state."""

from typing import Any

from spanseal.errors import LedgerUnavailable
from spanseal.ledger.database import Database
from spanseal.ledger.state.tables import ADDED_IN_VERSION_2

LEDGER_VERSION = 3

# A new ledger is made as version 1 and then upgraded, so that old and new ledgers cannot differ.
VERSION_1 = (
    "CREATE TABLE ledger (version INTEGER NOT NULL, origin TEXT NOT NULL, secret_check TEXT NOT NULL)",
    # One row. `seal` is the signature of the log's head by `key_id`, the key for new decisions.
    """CREATE TABLE head (
        size INTEGER NOT NULL, peaks BLOB NOT NULL, key_id TEXT NOT NULL, seal BLOB NOT NULL, syncs INTEGER NOT NULL
    )""",
    "CREATE TABLE public_keys (key_id TEXT PRIMARY KEY, pem TEXT NOT NULL, since INTEGER NOT NULL)",
    # `decision` is the seq of the decision's first event. `subtrees` holds the Merkle nodes that end here.
    """CREATE TABLE events (
        seq INTEGER PRIMARY KEY, decision INTEGER NOT NULL, body TEXT NOT NULL, previous BLOB NOT NULL,
        chain_hash BLOB NOT NULL, signature BLOB NOT NULL, key_id TEXT NOT NULL, subtrees BLOB NOT NULL
    )""",
    "CREATE INDEX events_by_decision ON events (decision, seq)",
    """CREATE TABLE decisions (
        seq INTEGER PRIMARY KEY, decision_id TEXT NOT NULL UNIQUE, workspace_id TEXT NOT NULL,
        created_at TEXT NOT NULL, kind TEXT NOT NULL, agent TEXT NOT NULL, tool TEXT, subject TEXT, verdict TEXT,
        status TEXT NOT NULL, trace_id TEXT, parent_decision_id TEXT, seed BLOB
    )""",
    "CREATE INDEX decisions_by_parent ON decisions (parent_decision_id) WHERE parent_decision_id IS NOT NULL",
    # A decision can span traces: an approved call runs in a later one.
    "CREATE TABLE traces (trace_id TEXT, decision INTEGER, PRIMARY KEY (trace_id, decision)) WITHOUT ROWID",
    # `expires_at` and the encrypted `arguments` are cleared once the call has started or ended.
    "CREATE TABLE approvals (decision_id TEXT PRIMARY KEY, request TEXT, expires_at TEXT, arguments BLOB)",
    "CREATE INDEX approvals_by_request ON approvals (request)",
    "CREATE INDEX approvals_by_expiry ON approvals (expires_at) WHERE expires_at IS NOT NULL",
    # A limit's running total, and the parts of it that will leave its window. Amounts are encrypted.
    "CREATE TABLE budgets (budget TEXT PRIMARY KEY, total BLOB NOT NULL, expires_at TEXT)",
    "CREATE INDEX budgets_by_expiry ON budgets (expires_at) WHERE expires_at IS NOT NULL",
    "CREATE TABLE spending (budget TEXT NOT NULL, expires_at TEXT NOT NULL, amount BLOB NOT NULL)",
    "CREATE INDEX spending_by_budget ON spending (budget, expires_at)",
    "CREATE INDEX spending_by_expiry ON spending (expires_at)",
    "CREATE TABLE history (conversation TEXT, tool TEXT, PRIMARY KEY (conversation, tool)) WITHOUT ROWID",
    # Tool definitions as last seen and as accepted. `decision_id` names the signed acceptance.
    """CREATE TABLE pins (
        workspace_id TEXT, server TEXT, tool TEXT, seen TEXT NOT NULL, accepted TEXT, decision_id TEXT,
        PRIMARY KEY (workspace_id, server, tool)
    )""",
    # Events still due to LoopGrid Core. `refusal` says why Core will never take one.
    """CREATE TABLE outbox (
        seq INTEGER PRIMARY KEY, decision_id TEXT NOT NULL, workspace_id TEXT NOT NULL, refusal TEXT
    )""",
    "CREATE INDEX outbox_by_decision ON outbox (decision_id, seq)",
    # Each workspace's Core. `key_id` is its signer, and is unknown until it has taken an event.
    "CREATE TABLE cores (workspace_id TEXT PRIMARY KEY, origin TEXT NOT NULL, key_id TEXT)",
    # Core's id for each decision that began under a local one.
    "CREATE TABLE core_ids (decision_id TEXT PRIMARY KEY, core_id TEXT NOT NULL UNIQUE)",
    # Reviews found in Core's own queue. `seq` is the ledger's copy, which is not sent back, if it was accepted.
    "CREATE TABLE core_reviews (decision_id TEXT PRIMARY KEY, seq INTEGER)",
    # The decision that each of the host's idempotency keys made, by the key's keyed digest.
    "CREATE TABLE idempotency (key_digest TEXT PRIMARY KEY, decision_id TEXT NOT NULL)",
)

VERSION_2 = (
    # A writer of version 1 checks the version only when it starts, but reads `peaks` in every transaction.
    # This stops one that is still running, which would ignore the new state.
    "ALTER TABLE head RENAME COLUMN peaks TO frontier",
    "ALTER TABLE decisions ADD COLUMN rule_id TEXT",
    "ALTER TABLE decisions ADD COLUMN reviewer TEXT",
    "ALTER TABLE decisions ADD COLUMN would_have TEXT",
    *ADDED_IN_VERSION_2,
)

VERSION_3 = (
    "ALTER TABLE head RENAME COLUMN frontier TO tree",  # This stops a writer of version 2, in the same way.
    "ALTER TABLE head ADD COLUMN clock BLOB",  # The ledger's `Clock`, as of its last event.
    "ALTER TABLE budgets ADD COLUMN counted_at TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE spending ADD COLUMN own_end TEXT",
    "ALTER TABLE facts ADD COLUMN learned_at TEXT",
    """UPDATE facts SET learned_at =
        coalesce((SELECT created_at FROM decisions WHERE decision_id = facts.decision_id), expires_at)""",
    "ALTER TABLE history ADD COLUMN expires_at TEXT",
    "ALTER TABLE decisions ADD COLUMN also_matched TEXT",
    # Each tool's parameters and their nested fields, as a JSON list of lists of names.
    """CREATE TABLE parameters (
        workspace_id TEXT, agent TEXT, tool TEXT, names TEXT NOT NULL, PRIMARY KEY (workspace_id, agent, tool)
    )""",
    "CREATE INDEX history_by_expiry ON history (expires_at) WHERE expires_at IS NOT NULL",
    # What was answered to a remote client's recent calls, encrypted. An allowed one `is_open` until it is reported.
    """CREATE TABLE requests (
        request TEXT PRIMARY KEY, decision_id TEXT, held BLOB, is_open INTEGER NOT NULL, ends_at TEXT NOT NULL
    )""",
    "CREATE INDEX requests_by_end ON requests (ends_at)",
    "CREATE INDEX facts_by_date ON facts (learned_at)",
    "CREATE INDEX facts_in_doubt ON facts (scope) WHERE entry = decision_id",
    "CREATE INDEX decisions_open ON decisions (created_at) WHERE status = 'open'",
    "CREATE INDEX decisions_that_halt ON decisions (seq) WHERE kind = 'halt'",
    "CREATE INDEX decisions_on_clients ON decisions (seq) WHERE kind = 'client'",
    "CREATE INDEX decisions_restoring ON decisions (seq) WHERE kind = 'restored'",
    # The shares of limits that paused calls hold, for the resumed calls to take over.
    "CREATE TABLE paused (share TEXT NOT NULL, charged_at TEXT NOT NULL, expires_at TEXT NOT NULL)",
    "CREATE INDEX paused_by_share ON paused (share)",
    "CREATE TABLE warrant_key (key_id TEXT PRIMARY KEY)",  # At most one row.
    # The latest reset of each subject's own conversation. `owner` is a keyed digest.
    "CREATE TABLE resets (owner TEXT PRIMARY KEY, decision_id TEXT NOT NULL)",
)


def version_of(database: Database[Any]) -> int:
    """0 for an empty database. Raises for anything that this release must not touch."""
    tables = database.tables()
    if not tables:
        return 0
    row = database.one("SELECT version FROM ledger") if "ledger" in tables else None
    if not row or not isinstance(row[0], int) or row[0] < 1:
        raise LedgerUnavailable(f"{database.name} is a database, but not a spanseal ledger.")
    if row[0] > LEDGER_VERSION:
        raise LedgerUnavailable(
            f"The ledger {database.name} has format version {row[0]}, and this release reads up to "
            f"{LEDGER_VERSION}. Upgrade spanseal. The ledger was not changed."
        )
    return row[0]
