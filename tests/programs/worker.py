"""A worker that does as it is told: a JSON line in, a JSON line out. It uses only what release 0.1.0 had."""

import asyncio
import json
import logging
import sys
import threading
from contextlib import suppress
from pathlib import Path

from agent_framework import Agent, AgentSession, Content, Message

from spanseal import Bridge, SpansealError
from spanseal.testing import ScriptedClient, call

logging.disable()
ran = []


class Worker:
    bridge = None

    def open(self, policy, ledger, keys, description_locks=True):
        with suppress(ImportError):
            from spanseal.ledger import sqlite_files as files

            self.probe = getattr(self, "probe", files.has_description_locks)
            files.has_description_locks = self.probe if description_locks else lambda: False
        self.done = threading.Event()
        self.bridge = Bridge(policy, ledger, keys=keys)

    def close(self):
        if self.bridge:
            self.done.set()
            self.bridge.close()

    def spend(self, times):
        async def calls():
            for _ in range(times):
                await self._run([call("refund", amount=1), "Done."], "Go")

        asyncio.run(calls())

    def ask(self):
        session = AgentSession()
        (request,) = asyncio.run(self._run([call("refund", amount=500)], "Go", session)).user_input_requests
        response = request.to_function_approval_response(True)
        decision_id = request.additional_properties["loopgrid.decision_id"]
        return {"id": decision_id, "session": session.to_dict(), "response": response.to_dict()}

    def resume(self, paused):
        answer = Message("user", [Content.from_dict(paused["response"])])
        asyncio.run(self._run(["Done."], answer, AgentSession.from_dict(paused["session"])))

    def flush(self):
        self.bridge.span_processor.force_flush()

    def export(self, decision_id, path):
        Path(path).write_bytes(self.bridge.export_evidence(decision_id))

    def search(self, folder):
        """Reads every file, as an agent's search tool does."""
        for path in Path(folder).iterdir():
            with suppress(OSError):
                path.read_bytes()

    def keep_searching(self, folder):
        def search(done):
            while not done.wait(0.002):
                self.search(folder)

        threading.Thread(target=search, args=[self.done], daemon=True).start()

    async def _run(self, script, message, session=None):
        async def refund(amount: int) -> str:
            ran.append([self.bridge.current_decision_id, amount])
            return "refunded"

        agent = Agent(client=ScriptedClient(script), name="support", tools=[refund], middleware=self.bridge.middleware)
        with self.bridge.acting_for("user:alice"):
            return await agent.run(message, session=session)


worker = Worker()
for line in sys.stdin:
    name, *arguments = json.loads(line)
    try:
        reply = {"value": getattr(worker, name)(*arguments), "error": None}
    except SpansealError as error:
        reply = {"value": None, "error": f"{type(error).__name__}: {error}"}
    print(json.dumps(reply | {"ran": ran}), flush=True)
    ran.clear()
