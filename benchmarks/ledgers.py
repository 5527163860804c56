"""Builds a large ledger through the real writer, without the cost of running an agent.

python benchmarks/ledgers.py 1000000 big.db
"""

import gc
import random
import sys
from functools import partial

from spanseal.evidence import events as ev
from spanseal.evidence.canonical import encode
from spanseal.evidence.payloads import ALLOWED, BLOCKED, SPANSEAL, Trace
from spanseal.gate.admit import Caller
from spanseal.gate.session import Session
from spanseal.ledger.location import Location
from spanseal.ledger.opening import open_writer
from spanseal.loopgrid.mirror import NoCore
from spanseal.policy.live import LivePolicies

AGENT, MODEL = "support", "recorded"
TOOLS = ("get_order", "get_customer", "search_flights", "refund", "send_email")
POLICY = {"policy_id": "support", "version": "3", "policy_sha256": "5e" * 32, "reason": ""}
CALLS_PER_RUN = 2
DENIED_SHARE = 0.02
RUNS_PER_COMMIT = 200


def build(path, events):
    """The location of a ledger with at least `events` events. One that is already there is topped up.

    Each run has a trace of its own, three model calls and two tool calls, of which one in fifty is denied.
    """
    location = Location.of(path)
    writer = open_writer(location)
    session = Session(writer, LivePolicies([], listed=False), NoCore(), Caller())
    gc.disable()  # Collecting takes an eighth of the time, and counting references frees it all.
    try:
        size = writer.flush().size
        while size < events:
            size = writer.commit_blocking(partial(_runs, session=session, until=events), sync=False).head.size
    finally:
        gc.enable()
        writer.close()
    return location


def _runs(tx, session, until):
    for _ in range(RUNS_PER_COMMIT):
        if _run(tx, session).seq >= until:
            return


def _run(tx, session):
    trace_id, subject = random.randbytes(16).hex(), f"user:{random.randrange(10_000)}"
    trace = _span(trace_id)
    run = session.opening(session.header("run", subject=subject), AGENT, trace, model=MODEL)
    salts = tx.secret.salts(run.seed)
    run.write(tx)
    children = []
    for _ in range(CALLS_PER_RUN):
        reply = _model_call(tx, run.decision_id, trace_id, salts)
        header = session.header("tool", subject=subject, parent_decision_id=run.decision_id, proposed_by=reply)
        children.append(_tool_call(tx, session, header, trace_id))
    _model_call(tx, run.decision_id, trace_id, salts)
    closing = trace.payload(status="completed", usage={"input": 7200, "output": 240}, children=sorted(children))
    return tx.append(run.decision_id, ev.Draft(ev.CLOSED, SPANSEAL, closing))


def _model_call(tx, decision_id, trace_id, salts):
    event_id = ev.new_id("evt")
    payload = _span(trace_id).payload(
        model=MODEL,
        usage={"input": 2400, "output": 80},
        input_commitment=salts.commit(event_id, "prompt", encode("Please help.")),
        reply_commitment=salts.commit(event_id, "reply", encode("Done.")),
    )
    tx.append(decision_id, ev.Draft(ev.MODEL_COMPLETED, ev.Actor("agent", AGENT), payload, event_id))
    return event_id


def _tool_call(tx, session, header, trace_id):
    tool, trace = random.choice(TOOLS), _span(trace_id)
    about = {"model": MODEL, "action": {"tool": tool}, "committed": {"arguments": encode({"order": 42})}}
    call = session.opening(header, AGENT, trace, **about)
    salts = tx.secret.salts(call.seed)
    call.write(tx)
    denied = random.random() < DENIED_SHARE
    verdict = trace.payload(decision=BLOCKED if denied else ALLOWED, rule_id=f"{tool}-rule", **POLICY)
    tx.append(call.decision_id, ev.Draft(ev.POLICY_EVALUATED, ev.Actor("policy", "support"), verdict))
    if not denied:
        tx.append(call.decision_id, ev.Draft(ev.REQUESTED, ev.Actor("agent", AGENT), trace.payload(tool=tool)))
        event_id = ev.new_id("evt")
        result = _span(trace_id).payload(tool=tool, result_commitment=salts.commit(event_id, "result", encode("ok")))
        tx.append(call.decision_id, ev.Draft(ev.EXECUTED, ev.Actor("tool", tool), result, event_id))
    return call.decision_id


def _span(trace_id):
    return Trace(trace_id, random.randbytes(8).hex())


if __name__ == "__main__":
    build(sys.argv[2], int(sys.argv[1]))
