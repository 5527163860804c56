"""The least that any bridge of this design must do, to show how much of the cost is spanseal's own.

That is three middleware, the gate's span, eight signatures, and two commits on another thread, one of them synced.
There is no policy, encoding, commitment, log or index.
"""

import asyncio
import queue
import sqlite3
import threading
from pathlib import Path

import nacl.bindings
from agent_framework import agent_middleware, chat_middleware, function_middleware
from opentelemetry import trace

_EVENT = bytes(800)


def middleware(folder):
    jobs, tracer = queue.SimpleQueue(), trace.get_tracer("floor")
    threading.Thread(target=_write, args=(Path(folder) / "floor.db", jobs), daemon=True).start()

    def commit(events, sync):
        done = asyncio.get_running_loop().create_future()
        jobs.put((events, sync, done))
        return done

    @agent_middleware
    async def run(_, call_next):
        await call_next()

    @chat_middleware
    async def model(_, call_next):
        await call_next()

    @function_middleware
    async def tool(_, call_next):
        span = tracer.start_span("authorize_tool refund")
        await commit(7, sync=True)
        span.end()
        await call_next()
        await commit(1, sync=False)

    return [run, model, tool]


def _write(path, jobs):
    database, (_, key) = sqlite3.connect(path), nacl.bindings.crypto_sign_keypair()
    database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE events (body BLOB, signature BLOB)")
    while True:
        batch = [jobs.get()]
        batch += [jobs.get() for _ in range(jobs.qsize())]
        counts, syncs, waiting = zip(*batch, strict=True)
        rows = [(_EVENT, nacl.bindings.crypto_sign(_EVENT[:32], key)) for _ in range(sum(counts))]
        database.execute(f"PRAGMA synchronous = {'FULL' if any(syncs) else 'NORMAL'}")
        with database:
            database.executemany("INSERT INTO events VALUES (?, ?)", rows)
        waiting[0].get_loop().call_soon_threadsafe(_finish, waiting)


def _finish(waiting):
    for done in waiting:
        done.set_result(None)
