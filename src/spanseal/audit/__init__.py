"""Verification of ledgers, decisions and bundles. It needs no private key, and failure raises."""
