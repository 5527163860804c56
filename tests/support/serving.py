"""An ASGI application of this process, on a port that a browser can reach."""

import threading
from contextlib import contextmanager

import uvicorn

from support.waiting import until


@contextmanager
def serving(app, port):
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_config=None, ws="none"))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        until(lambda: server.started)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()
