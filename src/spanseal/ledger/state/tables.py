"""The tables of working state that version 2 of the ledger adds."""

ADDED_IN_VERSION_2: tuple[str, ...] = ()
