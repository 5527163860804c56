"""Posts notices to a host by the Standard Webhooks convention."""

import base64
import hmac
import json
import os
import time
from contextlib import suppress

import httpx

from spanseal.errors import BadInput
from spanseal.watch.notices import Notice, channel_name
from spanseal.watch.replies import body_text, quoted, retry_after
from spanseal.watch.sink import Undelivered

SECRET_VARIABLE = "SPANSEAL_WEBHOOK_SECRET"  # noqa: S105
MIN_SECRET_BYTES = 24  # The convention's own minimum.
TIMEOUT_SECONDS = 15


class Webhook:
    def __init__(self, url: httpx.URL) -> None:
        self.name = channel_name("webhook", str(url))
        self._url, self._keys = url, [_key(secret) for secret in os.environ.get(SECRET_VARIABLE, "").split() or [""]]
        self._address = f"{url.scheme}://{url.netloc.decode()}"  # Safe to show.
        self._client = httpx.Client(timeout=TIMEOUT_SECONDS)

    def send(self, notice: Notice) -> None:
        body, now = json.dumps({"type": notice.type, "timestamp": notice.timestamp, "data": notice.data}), time.time()
        digests = (hmac.digest(key, f"{notice.id}.{int(now)}.{body}".encode(), "sha256") for key in self._keys)
        headers = {
            "content-type": "application/json",
            "webhook-id": notice.id,
            "webhook-timestamp": str(int(now)),
            "webhook-signature": " ".join(f"v1,{base64.b64encode(digest).decode()}" for digest in digests),
        }
        try:
            response = self._client.post(self._url, content=body, headers=headers)
        except httpx.HTTPError as error:  # Its text can quote the address.
            raise Undelivered(f"{self._address} could not be reached ({type(error).__name__}).") from None
        if response.is_success:
            return
        private = (self._url.password, self._url.path.strip("/"), self._url.query.decode())
        answered = f"{self._address} answered HTTP {response.status_code} to {notice.id}"
        answered += quoted(body_text(response), private)
        if response.status_code == httpx.codes.GONE:
            raise Undelivered(f"{answered}. That asks for no more posts, so the address is off.", until="never")
        advice = f"It must answer with 2xx, and have the same {SECRET_VARIABLE}."
        raise Undelivered(f"{answered}. {advice}", wait=retry_after(response))


def _key(secret: str) -> bytes:
    with suppress(ValueError):
        encoded = secret.removeprefix("whsec_").rstrip("=")
        if len(key := base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)) >= MIN_SECRET_BYTES:
            return key
    raise BadInput(
        f"--webhook needs {SECRET_VARIABLE}: whsec_ and at least {MIN_SECRET_BYTES} random bytes in base64. "
        'Make one with: echo "whsec_$(openssl rand -base64 32)"'
    )
