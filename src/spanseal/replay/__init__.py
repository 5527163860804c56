"""Tries a policy on recorded conversations, through a real agent."""

import re
import secrets


def new_workspace() -> str:
    return f"replay-{secrets.token_hex(4)}"


def is_replay(workspace_id: str) -> bool:
    """Only notifications and lists for people go by this."""
    return re.fullmatch("replay-[0-9a-f]{8}", workspace_id) is not None
