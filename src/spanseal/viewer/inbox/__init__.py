"""Pages on which a person answers the calls that wait for them. They are the only ones that write to the ledger."""
