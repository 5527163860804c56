"""The format of a warrant, and the check that the service which does the work makes. See docs/evidence-format.md."""

import base64
import hashlib
import json
import time
from collections.abc import Callable, Mapping
from typing import Any

import rfc8785
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from spanseal.errors import BadInput, Denied
from spanseal.evidence.canonical import Json, Unencodable, plain

TYPE = "txntoken+jwt"
ALGORITHM = "EdDSA"
LIFETIME_SECONDS = 60
MAX_CLOCK_LEAD_SECONDS = 60  # How far the gate's clock may be ahead of the service's.
MAX_WARRANT_CHARACTERS = 65_536


class WarrantKey:
    def __init__(self, key: Ed25519PrivateKey) -> None:
        self._key = key
        public = {"crv": "Ed25519", "kty": "OKP", "x": _base64(key.public_key().public_bytes_raw())}
        self.key_id = _base64(hashlib.sha256(rfc8785.dumps(public)).digest())  # Its thumbprint, by RFC 7638.
        self.jwk = public | {"kid": self.key_id, "alg": ALGORITHM, "use": "sig"}

    def sign(self, claims: Json) -> str:
        import jwt  # It loads slowly, and most processes that open a ledger never come here.

        return jwt.encode(claims, self._key, ALGORITHM, {"typ": TYPE, "kid": self.key_id})


def arguments_digest(salt: str, arguments: object) -> str | None:
    """Over RFC 8785, which every language can write. None if that cannot hold the `plain` arguments exactly."""
    try:
        return hashlib.sha256(salt.encode() + rfc8785.dumps(arguments)).hexdigest()  # type: ignore[arg-type]
    except ValueError:
        return None


def check_warrant(
    warrant: str | None,
    jwks: Mapping[str, Any] | str | bytes,
    *,
    audience: str,
    tool: str,
    arguments: Mapping[str, Any],
    seen: Callable[[str], bool],
) -> Json:
    """Returns the warrant's claims, or raises `Denied`. `jwks` is what `spanseal keys jwks` prints.

    `arguments` are the ones that you are about to act on. `seen` is given the warrant's id, remembers it, and says
    whether it had it before. It is called last, so a request that is refused uses up no warrant.
    """
    if not audience or not isinstance(audience, str):
        raise BadInput("audience must be your service's name, as the policy's `warrants` give it.")
    claims = _signed_claims(warrant, jwks, audience)
    if claims["iat"] > time.time() + MAX_CLOCK_LEAD_SECONDS:
        raise _refused("it is dated ahead. Check the clocks")
    if claims["scope"] != tool:
        raise _refused("it is for another tool")
    try:
        digest = arguments_digest(claims["tctx"]["salt"], plain(arguments))
    except Unencodable:
        digest = None
    if digest != claims["tctx"]["arguments_sha256"]:
        raise _refused("it is for other arguments. Those of a warrant include the tool's defaults")
    if not isinstance(was_seen := seen(claims["txn"]), bool):  # `set.add` would let every replay through.
        raise BadInput(f"seen must return True or False, and returned {type(was_seen).__name__}.")
    if was_seen:
        raise _refused("it was used before")
    return claims


def _signed_claims(warrant: object, jwks: Any, audience: str) -> Json:
    import jwt

    try:
        keys = jwt.PyJWKSet(dict(json.loads(jwks) if isinstance(jwks, str | bytes) else jwks)["keys"])
    except (jwt.PyJWTError, KeyError, TypeError, ValueError):
        raise BadInput("jwks must be what `spanseal keys jwks` prints, as text or parsed.") from None
    if not warrant:
        raise Denied("The request has no warrant.", rule_id="warrant")
    if not isinstance(warrant, str) or len(warrant) > MAX_WARRANT_CHARACTERS or not warrant.isascii():
        raise _refused("it is malformed")
    try:
        header = jwt.get_unverified_header(warrant)
        if header.get("typ") != TYPE:
            raise _refused("it is another kind of token")
        if not (key := next((key for key in keys.keys if key.key_id == header.get("kid")), None)):
            raise _refused("its key is not in the JWKS")
        options: Any = {"require": ["exp", "iat", "aud", "txn", "scope", "tctx"], "verify_iat": False}
        return jwt.decode(warrant, key, [ALGORITHM], options, audience=audience)
    except jwt.ExpiredSignatureError:
        raise _refused("it has expired") from None
    except jwt.InvalidAudienceError:
        raise _refused("it is for another service") from None
    except (jwt.PyJWTError, RecursionError):
        raise _refused("it is malformed, or its signature is wrong") from None


def _refused(cause: str) -> Denied:
    return Denied(f"The warrant is refused: {cause}.", rule_id="warrant")


def _base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()
