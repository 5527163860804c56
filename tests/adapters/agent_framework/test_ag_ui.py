"""The AG-UI example, served by the real `agent-framework-ag-ui`, as a browser would use it."""

import json
from uuid import uuid4

import httpx
import pytest

from support.backends import fetch_when, program, running
from support.postgres import free_port
from support.world import ROOT, World


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    world, port = World(tmp_path_factory.mktemp("ag-ui")), free_port()
    command = [program("ag-ui/bin/python"), ROOT / "tests" / "programs" / "ag_ui_server.py", port]
    with running(command, cwd=world.folder, env=world.environment() | {"PYTHONPATH": str(ROOT / "src")}):
        fetch_when(f"http://127.0.0.1:{port}/openapi.json", seconds=60)
        yield world, f"http://127.0.0.1:{port}"


class Chat:
    """A customer's thread."""

    def __init__(self, world, url, text="Refund order 7"):
        self.world, self.url, self.thread = world, url, uuid4().hex
        self.user = f"user:{self.thread}"  # Each has a daily limit.
        self.messages = [{"id": "1", "role": "user", "content": text}]
        self.send()

    def send(self, **more):
        body = {"threadId": self.thread, "runId": uuid4().hex, "messages": self.messages, **more}
        reply = httpx.post(f"{self.url}/agent", json=body, headers={"X-User": self.user}, timeout=60)
        events = [json.loads(line[5:]) for line in reply.text.splitlines() if line.startswith("data:")]
        assert events[-1]["type"] == "RUN_FINISHED", events[-1]
        self.requests = [event["value"] for event in events if event.get("name") == "function_approval_request"]
        for event in events:
            if event["type"] == "TOOL_CALL_RESULT":
                result = {"id": event["messageId"], "toolCallId": event["toolCallId"], "content": event["content"]}
                self.messages = [*self.messages, result | {"role": "tool"}]
            self.messages = event.get("messages", self.messages)
        return "".join(event["delta"] for event in events if event["type"] == "TEXT_MESSAGE_CONTENT")

    def resume(self, accepted=True):
        answer = {"status": "resolved", "payload": {"accepted": accepted}}
        return self.send(resume=[answer | {"interruptId": request["id"]} for request in self.requests])

    @property
    def decision_id(self):
        (request,) = self.requests
        return request["decision_id"]

    def review(self, user, approved=True, decision_id=None):
        url = f"{self.url}/reviews/{decision_id or self.decision_id}"
        return httpx.post(url, json={"approved": approved}, headers={"X-User": user}, timeout=60).status_code


@pytest.fixture(params=["rule", "always-require", "approver"])
def chat(request, site):
    world, url = site
    yield Chat(world, f"{url}/{request.param}")
    world.assert_verifies()


def test_the_event_names_the_decision_and_the_call_runs_once_it_is_reviewed(chat):
    decision_id = chat.decision_id
    assert (chat.review(chat.user), chat.review("user:dana")) == (403, 200)
    assert chat.resume() == "delivered | refunded"
    assert chat.world.types(decision_id).count("tool_requested") == 1


def test_accepting_before_the_review_asks_again(chat):
    decision_id = chat.decision_id
    for _ in range(2):
        assert (chat.resume(), chat.decision_id) == ("", decision_id)
    assert "tool_requested" not in chat.world.types(decision_id)

    assert chat.review("user:dana") == 200
    assert chat.resume() == "delivered | refunded"


def test_the_reviewers_no_outweighs_the_browsers_yes(chat):
    decision_id = chat.decision_id
    assert chat.review("user:dana", approved=False) == 200
    assert "refund was denied" in chat.resume()
    assert "tool_requested" not in chat.world.types(decision_id)


def test_declining_in_the_browser_runs_nothing(chat):
    decision_id = chat.decision_id
    assert "rejected" in chat.resume(accepted=False)

    (status,) = [entry.status for entry in chat.world.decisions() if entry.decision_id == decision_id]
    # AG-UI settles the refusal of an always_require tool by itself, before the agent runs.
    assert status == ("pending" if chat.url.endswith("always-require") else "rejected")


def test_two_requests_of_which_one_is_reviewed_in_time(chat):
    chat = Chat(chat.world, chat.url, "Refund orders 7 and 8")
    first, second = (request["decision_id"] for request in chat.requests)
    assert chat.review("user:dana", decision_id=first) == 200
    assert (chat.resume(), chat.decision_id) == ("", second)

    assert chat.review("user:dana") == 200
    assert chat.resume() == "delivered | refunded | refunded"
