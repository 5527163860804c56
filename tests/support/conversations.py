"""Recorded conversations, and replaying them."""

import json
import re

from support.world import run_program


def recorded(*calls):
    made = [
        {"id": "1", "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
        for name, args in calls
    ]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Help"}]},
        *(
            m
            for one in made
            for m in (
                {"role": "assistant", "content": None, "tool_calls": [one]},
                {"role": "tool", "tool_call_id": "1", "content": "ok"},
            )
        ),
        {"role": "assistant", "content": "Done \u2028 now."},
    ]
    return json.dumps({"messages": messages}, ensure_ascii=False) + "\n"


LINE = recorded(("refund", {"amount": 500}), ("delete_order", {"ctx": 1}), ("get_order", {"ctx": 1}))


def replay(world, conversations, policy, *flags):
    """In a process of its own, since it sets the global tracer provider."""
    where = ["--ledger", world.ledger, "--keys", world.keys]
    result = run_program(
        "-m", "spanseal", "replay", conversations, "--policy", policy, *where, "--json", *flags, cwd=world.folder
    )
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    return [report[key] for key in ("conversations", "tool_calls", "allowed", "asked", "denied", "by_rule")]


def private_values(conversations):
    """Customer ids, payment ids, e-mail addresses, streets and names that are too long to occur by chance."""
    text = conversations.read_text().replace("\\", "")
    found = re.findall(r"[a-z]+_[a-z]+_\d{4,7}|certificate_\d{7}|[\w.]+@example\.com", text)
    return {*found, *re.findall(r'"(?:address1|first_name|last_name)": "([^"]{6,})"', text)}
