"""Processor seconds of one thing that grows with a policy's use: policies.py NAME FOLDER SIZE."""

import asyncio
import json
import statistics
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from spanseal import Bridge, Denied
from spanseal.bridge import parts_of
from spanseal.client.proposal import Proposal, Tool
from spanseal.evidence.events import Actor
from spanseal.evidence.halts import Halt
from spanseal.ledger.state import halts

SHELL = "default: allow\nrule_sets: [{use: destructive-commands, tools: [sh]}]"
FACTS = """default: allow
facts: [{id: paid, tools: [get_order], key: args.order, value: result}]
rules: [{id: too-much, tools: [refund], when: "args.amount > facts.paid[args.order]", effect: deny}]
"""


def bridge_with(folder, policy):
    (folder / "policy.yaml").write_text(policy)
    return Bridge(folder / "policy.yaml", folder / "evidence.db")


def seconds(work, times=5):
    def once():
        began = time.process_time()
        work()
        return time.process_time() - began

    return statistics.median(once() for _ in range(times))


def attempt(bridge, tool, arguments):
    with suppress(Denied), bridge.authorize(tool, arguments):
        pass


def nesting(folder, characters):
    with bridge_with(folder, SHELL) as bridge:
        serial = count()  # The last few lines are remembered.
        return seconds(lambda: attempt(bridge, "sh", {"command": "xargs " * (characters // 6) + f"ls {next(serial)}"}))


def orders(folder, number):
    """All are looked up at once, and then all refunded at once."""

    async def use(bridge, tool, order):
        async with bridge.authorize(tool, {"order": order, "amount": 5}) as permit:
            permit.result = 80

    async def run(bridge):
        async with bridge.run():
            for tool in ("get_order", "refund"):
                await asyncio.gather(*(use(bridge, tool, order) for order in range(number)))

    with bridge_with(folder, FACTS) as bridge:
        return seconds(lambda: asyncio.run(run(bridge)), 3)


def rules(folder, number):
    """All are for the tool that is called, whose argument has 1,000 rows."""
    listed = "".join(f"- {{id: r{n}, tools: [t], when: args.n == {n}, effect: deny}}\n" for n in range(number))
    arguments = {"n": -1, "rows": [{"id": n, "name": f"customer {n}"} for n in range(1000)]}
    with bridge_with(folder, f"default: allow\nrules:\n{listed}") as bridge:
        return seconds(lambda: attempt(bridge, "t", arguments))


def halted(folder, number):
    """None stops the call. Two workers take turns, so each finds that the other has written."""
    with bridge_with(folder, "default: allow") as one, bridge_with(folder, "default: allow") as other:
        each = [Halt("Fraud.", tools=(f"tool_{n}",)) for n in range(number)]
        writer = one._embedded.writer
        writer.commit_blocking(lambda tx: [halts.impose(tx, halt, Actor("human", "operator")) for halt in each])
        return seconds(lambda: [attempt(bridge, "t", {}) for bridge in (one, other)], 9) / 2


def waiting(folder, number):
    """Listed by the worker that took the calls, with another call between two listings."""

    async def ask(gate):
        for start in range(0, number, 500):
            proposals = (Proposal(Tool("t"), {"n": n}) for n in range(start, min(start + 500, number)))
            await asyncio.gather(*map(gate.authorize, proposals))

    with bridge_with(folder, "default: ask\nrules: [{id: r, tools: [free], effect: allow}]") as bridge:
        asyncio.run(ask(parts_of(bridge)[0]))
        return seconds(lambda: (attempt(bridge, "free", {}), bridge.approvals.pending()), 3)


def texts(folder, rows):
    """`own-files` alone, on rows with two texts each."""
    from spanseal.policy.own_files import names_own_file

    arguments = {"rows": [{"id": n, "name": f"customer {n}", "note": f"order/{n}"} for n in range(rows)]}
    return seconds(lambda: names_own_file(arguments, [str(folder / "evidence.db")]), 21)


if __name__ == "__main__":
    name, folder, size = sys.argv[1:]
    print(json.dumps(globals()[name](Path(folder), int(size))))
