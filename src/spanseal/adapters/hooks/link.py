"""What `install` keeps for a hook, and its requests to the gate. They are those of `protocol/messages.py`."""

import http.client
import json
import os
import ssl
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from spanseal.adapters.hooks.agents import DEADLINE_SECONDS, Json
from spanseal.errors import BadInput, Denied, LedgerUnavailable


class Link(NamedTuple):
    gate: str
    credential: str
    settings_folder: str  # The agent's.
    viewer_url: str | None = None
    certificates: str | None = None

    @classmethod
    def read(cls, path: Path) -> "Link":
        try:
            return cls(**json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError):
            raise BadInput(f"{path} is missing or damaged. A person must run `spanseal hook install`.") from None

    def ask(self, kind: str, request: Json, *records: Json) -> Any:
        """It follows no redirect and heeds no proxy setting."""
        url, seconds = urlsplit(self.gate), DEADLINE_SECONDS / 3
        if url.scheme == "http":
            connection = http.client.HTTPConnection(url.netloc, timeout=seconds)
        else:
            trust = ssl.create_default_context(cafile=self.certificates)
            connection = http.client.HTTPSConnection(url.netloc, timeout=seconds, context=trust)
        body = json.dumps({"request": request, "records": records}).encode()
        headers = {"Authorization": f"Bearer {self.credential}", "Content-Type": "application/json"}
        try:
            connection.request("POST", f"{url.path.rstrip('/')}/v1/{kind}", body, headers)
            response = connection.getresponse()
            reply = json.loads(response.read())
            if response.status == 200:
                return reply["answer"]
            raise (Denied if reply["error"] == "Denied" else LedgerUnavailable)(reply["message"])
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise LedgerUnavailable(f"The gate {self.gate} gave no answer ({cause}).") from None
        finally:
            connection.close()


def default_path(agent: str) -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "spanseal", "hooks", f"{agent}.json")


def tagged(value: Any) -> Any:
    """A parsed JSON value in the form that `evidence.canonical` gives it. That module loads too slowly for a hook."""
    if isinstance(value, dict):
        return {"$" * key.startswith("$") + key: tagged(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(tagged, value))
    if isinstance(value, float) and value.is_integer():
        from decimal import Decimal

        return int(Decimal(repr(value)))
    return value


def digest(value: Any) -> str:
    text = json.dumps(tagged(value), sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return sha256(text.encode("utf-8", "surrogatepass")).hexdigest()
