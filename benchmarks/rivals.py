"""The rivals' side of the comparison. Run by run.py in the environment of rivals.txt: rivals.py NAME FOLDER."""

import asyncio
import json
import multiprocessing
import secrets
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from workload import ARGUMENTS, Workload, median_seconds

TOOLKIT_POLICY = """
apiVersion: governance.toolkit/v1
name: support
agents: ['*']
default_action: deny
rules: [{name: refunds, condition: "action.type == 'refund'", action: allow}]
"""


class _OnlyAnswers(BaseHTTPRequestHandler):
    wbufsize = -1

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        reply = json.dumps({"decision_id": f"dec_{secrets.token_hex(12)}"}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


def bare(_):
    return asyncio.run(median_seconds(Workload().run, 500))


def loopgrid_adapter(_):
    from loopgrid_microsoft_agent import LoopGridMicrosoftAgent

    server = HTTPServer(("127.0.0.1", 0), _OnlyAnswers)
    multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True).start()
    adapter = LoopGridMicrosoftAgent(base_url=f"http://127.0.0.1:{server.server_port}", agent_id="support")

    def decided():
        decision = adapter.start_decision(
            decision_type="refund",
            agent={"id": "support"},
            authority={"acting_for": "user:alice"},
            model={"name": "scripted"},
            context={"channel": "chat"},
            proposed_action={"tool": "refund", "arguments": ARGUMENTS},
            policy={"decision": "auto_allowed", "policy_id": "support", "version": "3"},
        )
        return adapter.decision_context(decision["decision_id"])

    return asyncio.run(median_seconds(Workload(adapter.middleware, around=decided).run, 20))


def governance_toolkit(folder):
    from agentmesh.governance import AuditLog, PolicyEngine
    from agentmesh.governance.audit_backends import FileAuditSink

    engine, calls = PolicyEngine(conflict_strategy="deny_overrides"), 5000
    engine.load_yaml(TOOLKIT_POLICY)
    log = AuditLog(sink=FileAuditSink(Path(folder) / "audit.jsonl", secrets.token_bytes(32)))
    start = time.perf_counter()
    for _ in range(calls):
        decision = engine.evaluate("did:a", {"action": {"type": "refund"}, "args": ARGUMENTS})
        log.log("tool_invocation", "did:a", "refund", data=ARGUMENTS, policy_decision=decision.action)
    if not decision.allowed:
        raise RuntimeError("The toolkit denied the call, so the figure would be wrong.")
    return (time.perf_counter() - start) / calls


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
