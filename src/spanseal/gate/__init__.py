"""Authorizes calls and records them. It knows no agent framework."""
