"""The settings of the HTTP servers that agents reach: the gate service and the MCP gateway."""

import ssl
from pathlib import Path
from typing import Any

import uvicorn

from spanseal.errors import BadInput

IDLE_SECONDS = 75  # Longer than a client keeps a connection, so that a server never closes one that is being used.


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
