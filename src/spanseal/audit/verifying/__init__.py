"""Verifies a ledger, a decision, a bundle, a checkpoint or a disclosure."""
