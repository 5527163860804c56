"""Runs the service until it is told to stop, and then lets the requests that are under way finish."""

import ipaddress
import socket
from pathlib import Path

import uvicorn

from spanseal.embedded import Embedded
from spanseal.errors import BadInput
from spanseal.service.app import create_app
from spanseal.service.callers import Callers
from spanseal.service.ports import open_port
from spanseal.serving import configured

GRACE_SECONDS = 30


class Server(uvicorn.Server):
    def __init__(self, embedded: Embedded, tls: tuple[Path, Path] | None = None) -> None:
        self._callers = Callers(embedded)
        app = create_app(embedded, self._callers)
        super().__init__(configured(app, tls, GRACE_SECONDS, date_header=False, proxy_headers=False, loop="asyncio"))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._callers.stopping.set()  # Calls that wait go to another gate.
        await super().shutdown(sockets)


def listen(host: str, port: int, *, has_tls: bool) -> socket.socket:
    """For a server that takes credentials."""
    try:
        address = str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])
    except OSError as error:
        raise BadInput(f"The address of {host} is unknown: {error.strerror}.") from None
    if not has_tls and not ipaddress.ip_address(address).is_loopback:
        raise BadInput("Beyond loopback, credentials would travel in the clear. Give --tls-cert and --tls-key.")
    return open_port(address, port)
