"""A scripted model behind OpenAI's two APIs, on loopback. Like a provider, it refuses a call that has no result."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from agent_framework.openai import OpenAIChatClient, OpenAIChatCompletionClient
from openai import AsyncOpenAI, DefaultAsyncHttpxClient


class Refused(Exception):
    pass


class Provider(ThreadingHTTPServer):
    """`play` takes the turns: text, or a list of (tool, arguments). `requests` holds the bodies received since."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.play()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def play(self, *turns):
        self.turns, self.requests, self.stored = list(turns), [], {None: []}

    def connect(self):
        plain = DefaultAsyncHttpxClient(verify=False, trust_env=False)  # Loading certificates is slow.
        return AsyncOpenAI(base_url=self.url, api_key="test", max_retries=0, http_client=plain)

    def client(self, api, connection, **options):
        kind = {"chat": OpenAIChatCompletionClient, "responses": OpenAIChatClient}[api]
        return kind(model="m", async_client=connection, **options)

    def next_turn(self):
        """Its text, and its calls as (id, tool, arguments)."""
        if not self.turns:
            raise Refused("The script has ended.")
        turn, number = self.turns.pop(0), len(self.requests)
        if isinstance(turn, Exception):
            raise turn
        if isinstance(turn, str):
            return turn, []
        return None, [(f"call_{number}_{n}", tool, json.dumps(given)) for n, (tool, given) in enumerate(turn)]

    def chat(self, body):
        _check([step for message in body["messages"] for step in _chat_steps(message)])
        text, calls = self.next_turn()
        message = {"role": "assistant", "content": text}
        if calls:
            message["tool_calls"] = [
                {"index": n, "id": call_id, "type": "function", "function": {"name": tool, "arguments": given}}
                for n, (call_id, tool, given) in enumerate(calls)
            ]
        reply = {"id": f"chat_{len(self.requests)}", "created": 1, "model": "m-1"}
        end = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
        usage = {"usage": {"prompt_tokens": 11, "completion_tokens": 2, "total_tokens": 13}}
        if not body.get("stream"):
            return reply | usage | {"choices": [end | {"message": message}]}
        return [
            reply | {"choices": [{"index": 0, "delta": message}]},
            reply | usage | {"choices": [end | {"delta": {}}]},
        ]

    def responses(self, body):
        items = self.stored[body.get("previous_response_id")] + body["input"]
        _check([(_STEPS[item["type"]], item["call_id"]) for item in items if item.get("type") in _STEPS])
        (text, calls), number = self.next_turn(), len(self.requests)
        part = {"type": "output_text", "text": text, "annotations": []}
        output = [
            {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id, "name": tool, "arguments": given}
            for call_id, tool, given in calls
        ] or [{"type": "message", "id": f"msg_{number}", "role": "assistant", "content": [part]}]
        reply = {"id": f"resp_{number}", "created_at": 1, "model": "m-1", "status": "completed", "output": output}
        if body.get("store", True):
            self.stored[reply["id"]] = items + output
        if not body.get("stream"):
            return reply
        events = [{"type": "response.created", "response": reply | {"status": "in_progress", "output": []}}]
        for n, item in enumerate(output):
            at = {"output_index": n, "item_id": item["id"], "content_index": 0}
            kind, delta = ("function_call_arguments", item["arguments"]) if calls else ("output_text", text)
            events += [
                at | {"type": "response.output_item.added", "item": item},
                at | {"type": f"response.{kind}.delta", "delta": delta},
                at | {"type": "response.output_item.done", "item": item},
            ]
        return [*events, {"type": "response.completed", "response": reply}]


_STEPS = {"function_call": "call", "function_call_output": "result"}


def _chat_steps(message):
    if message["role"] == "tool":
        return [("result", message["tool_call_id"])]
    return [("say", None), *(("call", call["id"]) for call in message.get("tool_calls", ()))]


def _check(steps):
    """Each call has exactly one result. In Chat Completions, it comes before anyone speaks again."""
    unanswered = []
    for step, call_id in [*steps, ("say", None)]:
        if step == "call":
            unanswered.append(call_id)
        elif step == "say" and unanswered:
            raise Refused(f"No tool output found for function call {unanswered[0]}.")
        elif step == "result" and call_id not in unanswered:
            raise Refused(f"No tool call found for function call output {call_id}.")
        elif step == "result":
            unanswered.remove(call_id)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        try:
            status, reply = 200, (self.server.responses if self.path == "/v1/responses" else self.server.chat)(body)
        except Refused as refusal:
            status, reply = 400, {"error": {"type": "invalid_request_error", "message": str(refusal)}}
        streamed = isinstance(reply, list)
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in reply) if streamed else json.dumps(reply)
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if streamed else "application/json")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
