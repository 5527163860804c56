"""Calls that wait for a person: who is answering, the one path that records an answer, and what a host can see."""
