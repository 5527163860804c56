"""Writing through to LoopGrid Core. The local ledger stays the record, and doubles as the outbox."""
