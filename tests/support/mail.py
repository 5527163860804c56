"""A mail server on loopback."""

from contextlib import contextmanager
from email import message_from_bytes, policy
from types import SimpleNamespace

from aiosmtpd.controller import Controller

from support.postgres import free_port


@contextmanager
def mail_server():
    """Yields its `messages`, its `url` for `--notify`, and `accepts`: how many it takes in all before it defers."""
    port = free_port()
    box = SimpleNamespace(messages=[], accepts=float("inf"))
    box.url = f"mailto://127.0.0.1:{port}?from=spanseal@example.com&to=managers@example.com"

    async def receive(server, session, envelope):
        if len(box.messages) >= box.accepts:
            return "451 Try again later"
        box.messages.append(message_from_bytes(envelope.content, policy=policy.default))
        return "250 OK"

    controller = Controller(SimpleNamespace(handle_DATA=receive), hostname="127.0.0.1", port=port)
    controller.start()
    try:
        yield box
    finally:
        controller.stop()
