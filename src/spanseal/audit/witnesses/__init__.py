"""Outsiders who vouch for the log: asking them, and checking what they signed."""
