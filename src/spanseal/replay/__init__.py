"""Tries a policy on recorded conversations, through a real agent."""
