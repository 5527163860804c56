"""Follows a ledger without end, and feeds what it verifies to sinks."""
