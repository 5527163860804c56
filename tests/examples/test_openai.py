"""The example with OpenAI's real client, against a scripted model on loopback."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from support.world import ROOT, run_program


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        last = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]
        refund = {
            "id": "1",
            "type": "function",
            "function": {"name": "refund", "arguments": '{"order": 42, "amount": 25}'},
        }
        message = {"content": last["content"]} if last["role"] == "tool" else {"tool_calls": [refund]}
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 11, "completion_tokens": 2, "total_tokens": 13}
        body = json.dumps({"id": "r", "created": 1, "model": "m-1", "choices": [choice], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_the_openai_example(world):
    with HTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = os.environ | {
            "OPENAI_BASE_URL": f"http://127.0.0.1:{server.server_port}/v1",
            "OPENAI_API_KEY": "test",
            "OPENAI_MODEL": "m",
            "SPANSEAL_LEDGER": world.ledger,
            "SPANSEAL_KEYS": str(world.keys),
        }
        result = run_program(ROOT / "examples" / "openai_agent.py", "Refund order 42", cwd=world.folder, env=env)
        server.shutdown()

    assert result.stdout == "Refunded 25.0 on order 42.\n", result.stderr
    assert world.statuses() == ["executed"]
    assert world.payloads(world.decisions("run")[0], "telemetry_ingested")[0]["usage"] == {"input": 22, "output": 4}
    world.assert_verifies()
