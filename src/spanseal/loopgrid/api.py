"""LoopGrid Core's HTTP API, through its SDK. No error here quotes a header, a request or a reply."""

import math
import re
import time
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypeVar

import httpx
import msgspec
from loopgrid import LoopGrid  # type: ignore[import-untyped]
from msgspec import Struct

from spanseal.errors import BadInput, LedgerUnavailable
from spanseal.evidence.canonical import Json
from spanseal.evidence.events import Actor

DEFAULT_TIMEOUT_SECONDS = 10.0
MAX_ATTEMPTS = 3
MAX_RETRY_AFTER_SECONDS = 120
# A write that we hung up on may still be running in Core, where the next one would fork the chain. So a request is
# kept open, and keeps its turn, for this many times as long as its caller waits.
_LINGER_FACTOR = 3
_HINTS = {
    401: "Check the API key: writing needs the scope ingest, and reading the scope read.",
    403: "The API key belongs to another workspace.",
    404: "It has no such decision, policy or route.",
}

T = TypeVar("T")
Client: TypeAlias = LoopGrid
RateLimit = Literal["ingest", "evaluate", "read"]  # Core counts each apart.
DecisionId = Annotated[str, msgspec.Meta(pattern=r"\Adec_[0-9a-f]{24}\Z")]


class CoreUnavailable(LedgerUnavailable):
    """Core did not do what was asked, but may later. `status` is None if it gave no usable answer."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status


class CoreRefused(CoreUnavailable):
    """Asking again cannot help."""


class WriteFailed(CoreUnavailable):
    """The cause may lie in this one event, so that Core would take others."""


class Deadline(NamedTuple):
    at: float
    patient: bool  # Whether to sit out a rate limit.

    @classmethod
    def after(cls, seconds: float, *, patient: bool = True) -> "Deadline":
        return cls(time.monotonic() + seconds, patient)

    @property
    def left(self) -> float:
        return max(self.at - time.monotonic(), 0)


class CoreEvent(Struct):
    decision_id: DecisionId
    event_type: str
    actor: Actor
    payload_commitment: str
    payload: Json


class _Listed(Struct):
    event_type: str


class _Listing(Struct):
    events: list[_Listed]


class _Integrity(Struct):
    valid: bool


def client_for(base_url: str | None, api_key: str | None, client: Client | None, workspace_id: str | None) -> Client:
    """The SDK's client for these arguments, or None if they name no Core. Its default address is never used."""
    if client is None:
        if base_url is None and api_key is None:
            return None
        if not isinstance(base_url, str) or not isinstance(api_key, str | None):
            raise BadInput("Name LoopGrid Core's URL as base_url. It and api_key must be strings.")
        key = api_key.strip() if api_key else None
        client = LoopGrid(base_url.strip(), key, workspace_id or "default", DEFAULT_TIMEOUT_SECONDS)
    elif not isinstance(client, LoopGrid):
        raise BadInput("client must be a loopgrid.LoopGrid.")
    elif base_url is not None or api_key is not None:
        raise BadInput("Give client, or base_url and api_key, but not both.")
    elif workspace_id not in (None, client.workspace_id):
        raise BadInput("workspace_id differs from the client's. Give one of them, or the same to both.")
    _origin(client.base_url)
    if not re.fullmatch(r"[!-~]*", client.api_key or ""):
        raise BadInput("The API key holds a space or a character that is not printable ASCII.")
    # The SDK puts it into URLs as it is.
    if not re.fullmatch(r"\w[\w.:@-]{0,63}", str(client.workspace_id), re.ASCII):
        raise BadInput("With LoopGrid Core, workspace_id is up to 64 letters, digits and the characters _ . : @ -")
    return client


def timeout_of(client: Client) -> float:
    return float(client.timeout) if isinstance(client.timeout, int | float) else DEFAULT_TIMEOUT_SECONDS


class _Pooled(LoopGrid):  # type: ignore[misc]
    """The SDK, over connections that are kept. This is the one use of its private `_request` and `_headers`."""

    def __init__(self, original: Client) -> None:
        # httpx logs each URL whole, so a user and password are taken out of it.
        url = httpx.URL(original.base_url)
        auth = (url.username, url.password) if url.userinfo else None
        super().__init__(str(url.copy_with(userinfo=b"")), workspace_id=original.workspace_id)
        self._original = original
        timeout = timeout_of(original)
        self.http = httpx.Client(auth=auth, timeout=httpx.Timeout(timeout * _LINGER_FACTOR, connect=timeout))

    def _request(self, method: str, path: str, **options: Any) -> Any:
        with self.http.stream(method, self.base_url + path, headers=self._original._headers(), **options) as response:
            # After a 500, Core fails the next request on that connection. One with an unread reply is not kept.
            if response.status_code != 500:
                response.read()
        response.raise_for_status()
        return response.json() if "json" in response.headers.get("content-type", "") else response.content


class Api:
    """For one process. Threads may share it."""

    def __init__(self, client: Client) -> None:
        self.origin = _origin(client.base_url)
        self.name = f"LoopGrid Core at {self.origin}"
        self.workspace_id: str = client.workspace_id
        self.timeout = timeout_of(client)
        # A subclass may bring its own transport, such as a client certificate.
        self._sdk = _Pooled(client) if type(client) is LoopGrid else client
        self._not_before: dict[RateLimit, float] = {"ingest": 0, "evaluate": 0, "read": 0}

    def call(self, request: Callable[[Client], object], shape: type[T], limit: RateLimit = "read") -> T:
        """One attempt. Nothing is sent before `Retry-After` is up, since Core counts refused requests too."""
        if self.wait_for(limit):
            raise self._rate_limited(limit)
        try:
            return msgspec.convert(request(self._sdk), shape, builtin_types=(bytes,))
        except httpx.HTTPStatusError as error:
            failure = self._failure(error.response, limit)
        except (ValueError, RecursionError):
            failure = CoreUnavailable(f"{self.name} gave a reply that is not of the kind that Core gives.", 200)
        except Exception as error:
            hung_up = limit == "ingest" and not isinstance(error, httpx.TimeoutException)
            kind = WriteFailed if hung_up else CoreUnavailable
            failure = kind(f"{self.name} did not answer ({type(error).__name__}).")
        raise failure  # Out here, so that it has no link to an exception that holds the key.

    def retrying(self, attempt: Callable[[], T], deadline: Deadline, limit: RateLimit = "read") -> T:
        failures = 0
        while True:
            try:
                return attempt()
            except CoreUnavailable as error:
                if error.status == 429:
                    pause, hopeful = self.wait_for(limit), deadline.patient
                else:
                    pause, failures = 0.1 * failures, failures + 1
                    hopeful = failures < MAX_ATTEMPTS and (error.status is None or error.status >= 500)
                if isinstance(error, CoreRefused) or not hopeful or pause >= deadline.left:
                    raise
            time.sleep(pause)

    def ask(self, request: Callable[[Client], object], shape: type[T], deadline: Deadline) -> T:
        return self.retrying(lambda: self.call(request, shape), deadline)

    def bundle(self, core_id: str, deadline: Deadline, *, include_payloads: bool = True) -> bytes:
        bundle = self.ask(lambda sdk: sdk.export_evidence(core_id, include_payloads), bytes, deadline)
        if not bundle.startswith(b"PK"):
            raise CoreUnavailable(f"{self.name} gave a reply that is not a bundle.", 200)
        return bundle

    def event_types(self, core_id: str) -> list[str]:
        """Getting a decision makes Core verify its whole workspace. This listing does not."""
        return [event.event_type for event in self.call(lambda sdk: sdk.payload_status(core_id), _Listing).events]

    def chain_problem(self, deadline: Deadline) -> str | None:
        """Core's own verdict on the workspace. A decision's bundle can verify although the chain around it does not."""
        if self.ask(lambda sdk: sdk.verify_workspace(), _Integrity, deadline).valid:
            return None
        return (
            f"{self.name} reports that its own chain of the workspace {self.workspace_id} does not verify. On SQLite, "
            "a review in its queue during a write forks it for good: run Core on PostgreSQL. The ledger is unaffected."
        )

    def wait_for(self, limit: RateLimit) -> float:
        return max(self._not_before[limit] - time.monotonic(), 0)

    def close(self) -> None:
        if isinstance(self._sdk, _Pooled):
            self._sdk.http.close()

    def _failure(self, response: httpx.Response, limit: RateLimit) -> CoreUnavailable:
        status = response.status_code
        if status == 429:
            asked = response.headers.get("retry-after", "")
            seconds = min(int(asked), MAX_RETRY_AFTER_SECONDS) if re.fullmatch(r"[0-9]{1,9}", asked) else 1
            self._not_before[limit] = time.monotonic() + max(seconds, 1)
            return self._rate_limited(limit)
        detail = _detail(response)
        code = detail.get("code") if isinstance(detail, dict) else None
        named = f" ({code})" if isinstance(code, str) and re.fullmatch(r"[a-z_]{1,40}", code) else ""
        # Any other 404 means a wrong URL, which can be put right.
        final = status in (409, 413, 422) or (status, detail) == (404, "Decision not found")
        reason = f"{self.name} answered {status}{named}. {_HINTS.get(status, '')}".strip()
        if final or (status, limit) == (400, "ingest"):
            return CoreRefused(reason, status)
        # Core's own 403 is about the key. One from a firewall in front of it can be about the body.
        about_us = status in (401, 404) or (status == 403 and isinstance(detail, str))
        return (WriteFailed if limit == "ingest" and not about_us else CoreUnavailable)(reason, status)

    def _rate_limited(self, limit: RateLimit) -> CoreUnavailable:
        seconds = math.ceil(self.wait_for(limit))
        return CoreUnavailable(f"{self.name} answered 429: its rate limit is reached for another {seconds} s.", 429)


def _detail(response: httpx.Response) -> object:
    try:
        return response.json()["detail"]
    except (ValueError, LookupError, TypeError, httpx.ResponseNotRead):
        return None


def _origin(base_url: str) -> str:
    """Safe to show: a URL's password and path are left out."""
    try:
        url = httpx.URL(base_url)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.query or url.fragment:
        raise BadInput("LoopGrid Core's URL must look like https://host[:port][/prefix].")
    return f"{url.scheme}://{url.netloc.decode()}"
