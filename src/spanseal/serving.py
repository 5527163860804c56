"""The settings of the HTTP servers that agents reach: the gate service and the MCP gateway."""

import asyncio
import ssl
from pathlib import Path
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from spanseal.errors import BadInput

IDLE_SECONDS = 75  # Longer than a client keeps a connection, so that a server never closes one that is being used.


class _Connection(HttpToolsProtocol):
    """Uvicorn times only the silence after a response, and would wait for a request's headers for ever."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_if_idle(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def _close_if_idle(self, at_last_look: object) -> None:
        idle_after = [self.cycle] if not self.cycle or self.cycle.response_complete else None
        if idle_after and idle_after == at_last_look:
            self.transport.close()
        else:
            self._next_look = self.loop.call_later(IDLE_SECONDS, self._close_if_idle, idle_after)


def configured(app: Any, tls: tuple[Path, Path] | None, grace_seconds: int, **more: Any) -> uvicorn.Config:
    """`tls` is a certificate and its key. Raises `BadInput` if they cannot be used."""
    certificate, key = tls or (None, None)
    config = uvicorn.Config(
        app,
        ssl_certfile=certificate,
        ssl_keyfile=key,
        log_level="warning",
        access_log=False,
        server_header=False,
        http=_Connection,
        ws="none",
        lifespan="off",
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=grace_seconds,
        **more,
    )
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise BadInput(f"The certificate {certificate} and its key {key} cannot be used: {error}") from None
    return config
