"""Thin translations from agent frameworks onto the gate."""
