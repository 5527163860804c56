"""The tables of working state that version 2 of the ledger adds."""

ADDED_IN_VERSION_2: tuple[str, ...] = (
    # The claims and the memory that a waiting call was judged with, encrypted.
    "ALTER TABLE approvals ADD COLUMN circumstances BLOB",
    # How many calls of the tool are admitted and not known to have started. NULL once one has.
    "ALTER TABLE history ADD COLUMN awaited INTEGER",
    # `scope` and `entry` are keyed digests. A row is read until `expires_at`, or by a waiting call until `kept_until`.
    """CREATE TABLE facts (
        scope TEXT, entry TEXT, seq INTEGER NOT NULL, decision_id TEXT NOT NULL, value BLOB NOT NULL,
        expires_at TEXT NOT NULL, kept_until TEXT NOT NULL, PRIMARY KEY (scope, entry)
    )""",
    "CREATE INDEX facts_by_end ON facts (kept_until)",
    "CREATE TABLE halts (decision_id TEXT PRIMARY KEY, until TEXT)",
    # Each policy's latest signed change, and every text that was ever in force, in the clear.
    """CREATE TABLE policies (
        workspace_id TEXT, name TEXT, sha256 TEXT NOT NULL, decision_id TEXT NOT NULL, PRIMARY KEY (workspace_id, name)
    )""",
    "CREATE TABLE policy_texts (sha256 TEXT PRIMARY KEY, source BLOB NOT NULL)",
    # The encrypted arguments that an event committed to, for a policy's `retain`.
    """CREATE TABLE retained (
        decision_id TEXT, event_id TEXT, expires_at TEXT NOT NULL, arguments BLOB NOT NULL,
        PRIMARY KEY (decision_id, event_id)
    )""",
    "CREATE INDEX retained_by_expiry ON retained (expires_at)",
    # Checkpoints with their cosignatures and time stamp. `signers` lists whose they are, and finds them.
    """CREATE TABLE witnessed (
        size INTEGER PRIMARY KEY, signers TEXT NOT NULL, stored_at TEXT NOT NULL, note TEXT NOT NULL, stamp BLOB
    )""",
    "CREATE INDEX witnessed_by_signers ON witnessed (signers, size)",
    # `decision_id` names the signed removal. `kept` lists the decisions that stay, by the seq of their first event.
    """CREATE TABLE archives (
        last_seq INTEGER PRIMARY KEY, decision_id TEXT NOT NULL, path TEXT NOT NULL, kept BLOB NOT NULL
    )""",
    # What is left of a removed decision, with the seq of its last event, and of each of its events.
    "CREATE TABLE archived (decision_id TEXT PRIMARY KEY, last_seq INTEGER NOT NULL) WITHOUT ROWID",
    "CREATE TABLE archived_leaves (seq INTEGER PRIMARY KEY, chain_hash BLOB NOT NULL, subtrees BLOB NOT NULL)",
)
