"""Reads a trace, and holds it to the ledger."""
