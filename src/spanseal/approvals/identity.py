"""Who a reviewer is: a name that the host asserts, or one that an OIDC token proves."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import jwt

from spanseal.errors import BadInput, Denied, PolicyError
from spanseal.evidence.canonical import label
from spanseal.evidence.names import checked_name
from spanseal.evidence.payloads import Review
from spanseal.policy.protocol import Identity

MAX_REASON_CHARACTERS = 1000
CLOCK_LEEWAY_SECONDS = 60
# No HMAC: with it, anyone who can read the key set could make a token.
_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
_LOOKS_LIKE_A_JWT = re.compile(r"eyJ[\w-]+\.[\w-]+\.")
_ENTRA_ID = re.compile(r"https://(login\.(partner\.)?microsoftonline\.\w+|sts\.windows\.net|[\w-]+\.ciamlogin\.com)/")
# Claims that only access tokens, delegations and logout tokens have: RFC 9068, 8693 and 8417, then Entra ID, Okta,
# Auth0 and a service account of Keycloak.
_NEVER_IN_AN_ID_TOKEN = ("scope", "act", "events", "scp", "appid", "azpacr", "cid", "gty", "clientHost")
# Claims in which an issuer says what a token is, with the word for a person's ID token: Keycloak, Cognito, Entra ID.
_KINDS = {"typ": "ID", "token_use": "id", "idtyp": "user"}
_CAUSES: dict[type[jwt.PyJWTError], str] = {
    jwt.ExpiredSignatureError: "it has expired",
    jwt.ImmatureSignatureError: "it is not valid yet, so check this machine's clock",
    jwt.InvalidIssuerError: "its `iss` is not exactly the policy's `identity.issuer`",
    jwt.InvalidAudienceError: "its `aud` is not the policy's `identity.audience`",
    jwt.InvalidSignatureError: "its signature does not hold",
    jwt.InvalidKeyError: "the policy's `identity.jwks` has no signing key with its `kid`",
    jwt.InvalidAlgorithmError: "it is not signed with the public-key algorithm of its key",
    jwt.DecodeError: "it is not a signed JSON Web Token",
}
PAIRWISE = (
    "The issuer's `sub` differs for each application, so an approval of one's own call could not be recognized. "
    "Set the policy's `identity.claim` to one that does not, and name subjects by it. In Entra ID that is `oid`."
)


@dataclass(frozen=True)
class OidcToken:
    """A reviewer's ID token. It is checked against the policy's `identity` section, and never stored."""

    token: str = field(repr=False)


@dataclass(frozen=True)
class Reviewer:
    """A person and their answer. `claims` are those of a token that was checked, and are never stored."""

    review: Review
    claims: dict[str, Any] | None = field(default=None, repr=False)


def checked_reason(reason: str) -> str:
    if len(reason) > MAX_REASON_CHARACTERS:
        raise BadInput(f"The reason is longer than the limit of {MAX_REASON_CHARACTERS} characters.")
    return label(reason)


def identified(reviewer: str | OidcToken, approved: bool, reason: str, identity: Identity | None) -> Reviewer:
    """May fetch the issuer's keys, so keep it off the event loop."""
    if not isinstance(approved, bool):
        raise BadInput("approved must be True or False.")
    reason = checked_reason(reason)
    if isinstance(reviewer, OidcToken):
        if identity is None:
            raise PolicyError("A token can be checked only with a policy that has an `identity` section.")
        claims = _claims_of(reviewer, identity)
        name = identity.prefix + checked_name(f"The token's {identity.claim}", claims[identity.claim])
        return Reviewer(Review(approved, name, reason, "verified", identity.issuer), claims)
    if isinstance(reviewer, str) and _LOOKS_LIKE_A_JWT.search(reviewer):
        raise BadInput("The reviewer looks like a token, which must not be recorded. Wrap it in OidcToken.")
    return Reviewer(Review(approved, checked_name("reviewer", reviewer), reason))


def is_pairwise(identity: Identity) -> bool:
    """Whether the issuer is known to give one person another name in each application."""
    return identity.claim == "sub" and bool(_ENTRA_ID.match(identity.issuer))


def _claims_of(reviewer: OidcToken, identity: Identity) -> dict[str, Any]:
    token = reviewer.token.strip()
    try:
        key = _signing_key(identity, token)
        if key.algorithm_name not in _ALGORITHMS:
            raise jwt.InvalidAlgorithmError
        claims = jwt.decode(
            token,
            key.key,
            algorithms=[key.algorithm_name],
            issuer=identity.issuer,
            audience=identity.audience,
            leeway=CLOCK_LEEWAY_SECONDS,
            options={"require": ["exp", "iss", "aud", identity.claim]},
        )
    except jwt.MissingRequiredClaimError as error:
        raise Denied(f"The reviewer's token was refused: it has no `{error.claim}` claim.") from None
    except jwt.PyJWTError as error:
        raise Denied(f"The reviewer's token was refused: {_CAUSES.get(type(error), type(error).__name__)}.") from None
    if sign := _sign_of_another_kind(jwt.get_unverified_header(token), claims, identity):
        raise Denied(f"The reviewer's token was refused: its `{sign}` shows that it is not a person's ID token.")
    # The second test knows Entra ID behind a name of the company's own.
    if is_pairwise(identity) or (identity.claim == "sub" and "tid" in claims and _differ(claims, "oid", "sub")):
        raise Denied(f"The reviewer's token was refused. {PAIRWISE}")
    if identity.claim == "email" and claims.get("email_verified") is not True:
        raise Denied("The reviewer's token was refused: its issuer has not verified the e-mail address.")
    return claims


def _sign_of_another_kind(header: dict[str, Any], claims: dict[str, Any], identity: Identity) -> str | None:
    """The claim that gives away an issuer's other tokens, which an agent may hold (RFC 8725 3.12; OIDC Core 3.1.3.7).

    No claim marks an ID token as one, so this can only look for the marks of the others.
    """
    client, subject = identity.audience, claims.get("sub")
    if str(header.get("typ", "jwt")).lower().removeprefix("application/") not in ("jwt", "id_token+jwt"):
        return "typ"
    expected = _KINDS | {"azp": client, "client_id": client}
    signs = [name for name in _NEVER_IN_AN_ID_TOKEN if name in claims]
    signs += (name for name, value in expected.items() if claims.get(name, value) != value)
    if claims["aud"] not in (client, [client]) and "azp" not in claims:
        signs.append("aud")
    if subject == client or (_ENTRA_ID.match(identity.issuer) and subject and subject == claims.get("oid")):
        signs.append("sub")  # An application's token for itself.
    return signs[0] if signs else None


def _differ(claims: dict[str, Any], one: str, other: str) -> bool:
    return one in claims and claims[one] != claims.get(other)


def _signing_key(identity: Identity, token: str) -> jwt.PyJWK:
    """A fault of the key set is a `PolicyError`, so that it is not taken for the reviewer's."""
    key_id = jwt.get_unverified_header(token).get("kid")
    for key in _key_set(identity.jwks):
        if hasattr(key.key, "sign"):
            raise PolicyError(f"{identity.jwks} holds a private key. Give only the issuer's public keys.")
        if key.key_id == key_id and key.public_key_use in ("sig", None):
            return key
    if "://" in identity.jwks:
        with suppress(jwt.PyJWTError, ValueError, OSError):  # The issuer may have a new key.
            return _client(identity.jwks).get_signing_key(str(key_id))
    raise jwt.InvalidKeyError


def _key_set(source: str) -> list[jwt.PyJWK]:
    try:
        if "://" in source:
            return _client(source).get_jwk_set().keys
        return jwt.PyJWKSet.from_dict(json.loads(Path(source).read_bytes())).keys
    except (jwt.PyJWKClientConnectionError, OSError) as error:
        raise PolicyError(f"The issuer's keys could not be fetched from {source}: {error.__cause__ or error}") from None
    except ValueError as error:
        cause = f"it is not JSON ({error})"
    except (AttributeError, jwt.PyJWTError):
        cause = 'it has no list "keys" with a usable public key in it'
    advice = "The provider's discovery document names the right one as `jwks_uri`."
    raise PolicyError(f"{source} is not a JSON Web Key Set: {cause}. {advice}")


@cache
def _client(url: str) -> jwt.PyJWKClient:
    return jwt.PyJWKClient(url, timeout=10)
