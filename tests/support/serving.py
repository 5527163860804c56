"""Puts applications of this process, and reports, in front of a browser."""

import socket
import threading
from contextlib import contextmanager

import uvicorn

from support.waiting import until


async def open_report(tab, world, *options):
    """From a file, as its reader would. Content that is put into a tab keeps the last page's ban on inline styles."""
    result = world.cli("report", *options, "-o", path := world.folder / "report.html", "--force")
    assert result.exit_code == 0, result.output
    await tab.goto(path.as_uri())


@contextmanager
def served(pages):
    """Serves what `browse` returns from this process, which is much sooner than `spanseal serve`."""
    server = uvicorn.Server(uvicorn.Config(pages.app, log_level="warning", ws="none", lifespan="off", loop="asyncio"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


@contextmanager
def serving(app, port):
    """Any application, with its lifespan, on a port that a provider already knows."""
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_config=None, ws="none", loop="asyncio"))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        until(lambda: server.started)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()
