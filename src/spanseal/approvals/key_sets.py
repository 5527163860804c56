"""Finds the public keys with which an issuer may have signed a token."""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jwt

from spanseal.errors import PolicyError

_RSA_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
# No HMAC: with it, anyone who can read the key set could make a token.
_ALGORITHMS = (*_RSA_ALGORITHMS, "ES256", "ES384", "ES512", "EdDSA")


class BadKeySet(PolicyError):
    """A fault of the key set, and not of the token or whoever brought it."""


def keys_for(source: str, header: dict[str, Any]) -> list[jwt.PyJWK]:
    """At least one, of the header's algorithm. A token that names no key may be signed with any of the set."""
    key_id = header.get("kid")
    keys = _signing_keys(source, key_id)
    if not keys and "://" in source:
        with suppress(jwt.PyJWTError, ValueError, OSError):  # The issuer may have a new key. This fetches the set anew.
            _client(source).get_signing_key(str(key_id))
        keys = _signing_keys(source, key_id)
    if not keys:
        raise jwt.InvalidKeyError
    if not (keys := [key for key in keys if key.algorithm_name == header.get("alg") in _ALGORITHMS]):
        raise jwt.InvalidAlgorithmError
    return keys


def _signing_keys(source: str, key_id: str | None) -> list[jwt.PyJWK]:
    keys = _key_set(source)
    if any(hasattr(key.key, "sign") for key in keys):
        raise BadKeySet(f"{source} holds a private key. Give only the issuer's public keys.")
    return [key for key in keys if key.public_key_use in ("sig", None) and key_id in (None, key.key_id)]


def _key_set(source: str) -> list[jwt.PyJWK]:
    try:
        if "://" in source:
            return _client(source).get_jwk_set().keys
        return jwt.PyJWKSet.from_dict(_with_algorithms(json.loads(Path(source).read_bytes()))).keys
    except (jwt.PyJWKClientConnectionError, OSError) as error:
        raise BadKeySet(f"The issuer's keys could not be fetched from {source}: {error.__cause__ or error}") from None
    except ValueError as error:
        cause = f"it is not JSON ({error})"
    except (AttributeError, TypeError, jwt.PyJWTError):
        cause = 'it has no list "keys" with a usable public key in it'
    advice = "The provider's discovery document names the right one as `jwks_uri`."
    raise BadKeySet(f"{source} is not a JSON Web Key Set: {cause}. {advice}")


def _with_algorithms(key_set: dict[str, Any]) -> dict[str, Any]:
    """A key's `alg` is optional (RFC 7517 4.4). PyJWT takes an RSA key without one to be for RS256 alone."""
    keys = []
    for key in key_set.get("keys", ()):
        is_for_any = isinstance(key, dict) and key.get("kty") == "RSA" and "alg" not in key
        keys += [key | {"alg": name} for name in _RSA_ALGORITHMS] if is_for_any else [key]
    return {"keys": keys}


class _Client(jwt.PyJWKClient):
    def fetch_data(self) -> Any:
        return _with_algorithms(super().fetch_data())


@cache
def _client(url: str) -> jwt.PyJWKClient:
    return _Client(url, timeout=10)
