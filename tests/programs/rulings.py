"""Prints what each policy file in a folder says of many calls. It runs on release 0.1.0 too."""

import itertools
import json
import sys
from pathlib import Path

from spanseal import Call, PolicyError
from spanseal.policy.loader import load_policy

TOOLS = ("refund", "get_order", "delete_customer", "send_email", "run_shell", "write_file", "fetch", "other")
ARGUMENTS = (
    *({"order": 1, "amount": amount} for amount in (5, 100, 100.01, 501, -1, "5")),
    *({"command": line, "path": "src/a.py", "url": "https://example.com/"} for line in ("ls -l", "rm -rf /")),
    {"facts": [1], "claims": {"now": 2}},
    {},
)
CALLS = list(itertools.product(TOOLS, ARGUMENTS, (None, "user:alice", "user:guest1"), ("support",), ((), TOOLS)))

for path in sorted(Path(sys.argv[1]).iterdir()):
    try:
        policy = load_policy(path)
    except PolicyError:  # A table of tests, or a Collector's settings.
        continue
    for call in CALLS:
        ruling = policy.decide(Call(*call))
        charges = [(each.limit.id, each.limit.max, each.limit.window, each.amount) for each in ruling.charges]
        terms = (ruling.reviewers, ruling.issuer, ruling.expires)
        rule = ruling.rule_id.partition("/")[0]  # The rules inside a shipped set are not the file's own.
        print(json.dumps([path.name, call, ruling.effect, rule, terms, charges], default=str))
