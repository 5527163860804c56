"""Opens the port of any of our servers."""

import socket

from spanseal.errors import BadInput


def open_port(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise BadInput(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    # Each connection inherits it. Else each reply waits for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
