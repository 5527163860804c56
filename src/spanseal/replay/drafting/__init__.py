"""Drafts a least-privilege policy from past calls."""
