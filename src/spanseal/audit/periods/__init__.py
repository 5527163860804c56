"""Extracts of a period: writing them, checking them, and archiving into them."""
