"""Connections to a gate service, and the threads that wait on them.

It is built on `http.client`, which takes an eighth of the processor time that httpx does, and heeds no proxy setting.
"""

import http.client
import queue
import re
import selectors
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from typing import Any
from urllib.parse import urlsplit

from spanseal.errors import BadInput, LedgerUnavailable
from spanseal.evidence.names import is_confidential

MAX_THREADS = 64
IDLE_SECONDS = 30  # Less than the gate and most load balancers keep a connection.


class Unreached(LedgerUnavailable):
    """No gate has answered. One may be back in a moment."""

    was_sent = False


class Line:
    def __init__(self, url: str, credential: str, timeout_seconds: float) -> None:
        try:
            parts = urlsplit(url := url.strip())
            self._address = str(parts.hostname), parts.port
        except ValueError:
            parts = None
        if not parts or not is_confidential(url) or parts.username or parts.query or parts.fragment:
            raise BadInput(
                "gate must be an https:// URL, or http:// on loopback: a credential is never sent in the clear."
            )
        if not credential:
            raise BadInput("A gate needs its credential: pass credential, or set SPANSEAL_CREDENTIAL.")
        if not re.fullmatch(r"[!-~]+", credential) or credential[0] in "'\"":
            raise BadInput("The credential has quotes, a space or a stray character. Give it just as it was printed.")
        self.name = f"The gate {url}"
        self.timeout_seconds = timeout_seconds
        self._prefix = parts.path.rstrip("/")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._headers = {"Authorization": f"Bearer {credential}", "Content-Type": "application/json"}
        self._idle: deque[tuple[float, http.client.HTTPConnection]] = deque()

    def anew(self) -> "Line":
        """With no connections yet."""
        line = copy(self)
        line._idle = deque()
        return line

    def post(self, path: str, body: bytes, gives_up_at: float) -> tuple[int, bytes]:
        """The status and the body. It follows no redirect."""
        connection, was_sent = self._connection(), False
        try:
            connection.timeout = max(gives_up_at - time.monotonic(), 0.001)
            if connection.sock is None:
                connection.connect()
            connection.sock.settimeout(connection.timeout)
            was_sent = True
            with suppress(BrokenPipeError):  # A refusal can come before the body has been read.
                connection.request("POST", self._prefix + path, body, self._headers)
            response = connection.getresponse()
            reply = response.read()
        except ssl.SSLCertVerificationError as error:
            connection.close()
            raise LedgerUnavailable(f"{self.name} is not trusted: {error.verify_message}. See SSL_CERT_FILE.") from None
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            cause = "it is too slow" if isinstance(error, TimeoutError) else getattr(error, "strerror", None)
            raise self._unreached(cause or type(error).__name__, was_sent) from None
        self._idle.append((time.monotonic(), connection))
        if response.status in (502, 504) or (response.status == 503 and not reply.startswith(b'{"error"')):
            raise self._unreached(f"a proxy answered with the status {response.status}", True)
        return response.status, reply

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop()[1].close()

    def _connection(self) -> http.client.HTTPConnection:
        with suppress(IndexError):
            while True:
                since, connection = self._idle.pop()
                # One that can be read from although nothing was asked has been closed by the other end.
                if time.monotonic() - since < IDLE_SECONDS and connection.sock and not _is_readable(connection.sock):
                    return connection
                connection.close()
        if self._tls:
            return http.client.HTTPSConnection(*self._address, context=self._tls)
        return http.client.HTTPConnection(*self._address)

    def _unreached(self, cause: str, was_sent: bool) -> Unreached:
        error = Unreached(f"{self.name} did not answer: {cause}.")
        error.was_sent = was_sent
        return error


def _is_readable(line: Any) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(line, selectors.EVENT_READ)
        return bool(selector.select(0))


class Workers:
    """Unlike `ThreadPoolExecutor`, these still work while the interpreter waits for other threads to end."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._room = threading.Semaphore(MAX_THREADS)

    def submit(self, function: Callable[..., Any], *arguments: object, alone: bool) -> Future[Any]:
        """A job that takes long runs `alone`, on a thread of its own. One that is cancelled still runs."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def job() -> None:
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)

        if not alone:
            self._jobs.put(job)
        if alone or (not self._idle.acquire(blocking=False) and self._room.acquire(blocking=False)):
            threading.Thread(target=job if alone else self._work, name="spanseal-request", daemon=True).start()
        return future

    def close(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job
            self._idle.release()
        self._jobs.put(None)
