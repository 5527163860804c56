"""Who a reviewer or a subject is: a name that the host asserts, or one that a token proves."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jwt

from spanseal.approvals.key_sets import keys_for
from spanseal.errors import BadInput, Denied, PolicyError
from spanseal.evidence.canonical import label
from spanseal.evidence.names import checked_name
from spanseal.evidence.payloads import Review
from spanseal.policy.protocol import Identity
from spanseal.protocol.messages import OidcToken

MAX_REASON_CHARACTERS = 1000
CLOCK_LEEWAY_SECONDS = 60
_LOOKS_LIKE_A_JWT = re.compile(r"eyJ[\w-]+\.[\w-]+\.")
_ENTRA_ID = re.compile(r"https://(login\.(partner\.)?microsoftonline\.\w+|sts\.windows\.net|[\w-]+\.ciamlogin\.com)/")
# Claims that only access tokens, delegations and logout tokens have: RFC 9068, 8693 and 8417, then Entra ID, Okta,
# Auth0 and a service account of Keycloak.
_NEVER_IN_AN_ID_TOKEN = ("scope", "act", "events", "scp", "appid", "azpacr", "cid", "gty", "clientHost")
# AD FS copies these two from the access token into the ID token. Only the latter also has one of the next three.
_COPIED_BY_AD_FS = ("scp", "appid")
_ONLY_IN_AN_ID_TOKEN = ("nonce", "at_hash", "c_hash")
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
class Reviewer:
    """A person and their answer. `claims` are those of a token that was checked, and are never stored."""

    review: Review
    claims: dict[str, Any] | None = field(default=None, repr=False)
    missed: set[str] = field(default_factory=set, repr=False, compare=False)  # Claims whose lack has been logged.


def checked_reason(reason: str) -> str:
    if len(reason) > MAX_REASON_CHARACTERS:
        raise BadInput(f"The reason is longer than the limit of {MAX_REASON_CHARACTERS} characters.")
    return label(reason)


def identified(
    reviewer: str | OidcToken,
    approved: bool,
    reason: str,
    identity: Identity | None,
    user_info: Mapping[str, Any] | None = None,
) -> Reviewer:
    """May fetch the issuer's keys, so keep it off the event loop.

    `user_info` is what the issuer's UserInfo endpoint said of the token's subject. The token's own claims prevail.
    """
    if not isinstance(approved, bool):
        raise BadInput("approved must be True or False.")
    reason = checked_reason(reason)
    if isinstance(reviewer, OidcToken):
        if identity is None:
            raise PolicyError("A token can be checked only with a policy that has an `identity` section.")
        claims = _claims_of(reviewer, identity, user_info or {})
        name = _name_in("reviewer", claims, identity)
        return Reviewer(Review(approved, name, reason, "verified", identity.issuer), claims)
    if isinstance(reviewer, str) and _LOOKS_LIKE_A_JWT.search(reviewer):
        raise BadInput("The reviewer looks like a token, which must not be recorded. Wrap it in OidcToken.")
    return Reviewer(Review(approved, checked_name("reviewer", reviewer), reason))


def subject_of(given: OidcToken, identity: Identity | None) -> tuple[str, dict[str, Any]]:
    """The name and the claims in a user's access token. It may fetch the issuer's keys."""
    if identity is None:
        raise PolicyError("A user's token can be checked only with a policy that has a `subject_identity` section.")
    header, claims = _signed("user", given, identity)
    if (
        "events" in claims
        or header.get("typ") == "id_token+jwt"
        or claims.get("typ") == "ID"
        or claims.get("token_use") == "id"
    ):
        raise Denied("The user's token was refused: it is not an access token.")
    return _name_in("user", claims, identity), claims


def is_pairwise(identity: Identity) -> bool:
    """Whether the issuer is known to give one person another name in each application."""
    return identity.claim == "sub" and bool(_ENTRA_ID.match(identity.issuer))


def _claims_of(reviewer: OidcToken, identity: Identity, user_info: Mapping[str, Any]) -> dict[str, Any]:
    header, signed = _signed("reviewer", reviewer, identity)
    if sign := _sign_of_another_kind(header, signed, identity):
        raise Denied(f"The reviewer's token was refused: its `{sign}` shows that it is not a person's ID token.")
    claims = {**user_info, **signed}
    if "email" in signed and user_info.get("email") != signed["email"] and "email_verified" not in signed:
        claims.pop("email_verified", None)  # It was said of another address.
    return claims


def _signed(whose: str, given: OidcToken, identity: Identity) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header and the claims of a token that the issuer has signed for this audience, and not for the other."""
    token, refused = given.token.strip(), f"The {whose}'s token was refused"
    try:
        header = jwt.get_unverified_header(token)
        claims = _verified(token, keys_for(identity.jwks, header), identity)
    except jwt.MissingRequiredClaimError as error:
        raise Denied(f"{refused}: it has no `{error.claim}` claim.") from None
    except jwt.PyJWTError as error:
        cause = _CAUSES.get(type(error), type(error).__name__)
        raise Denied(
            f"{refused}: {cause.replace('`identity.', '`subject_identity.') if whose == 'user' else cause}."
        ) from None
    if isinstance(claims["aud"], list) and identity.other_audience in claims["aud"]:
        raise Denied(f"{refused}: its `aud` names the audiences of both `identity` and `subject_identity`.")
    return header, claims


def _name_in(whose: str, claims: dict[str, Any], identity: Identity) -> str:
    refused = f"The {whose}'s token was refused"
    if claims.get(identity.claim) is None:
        raise Denied(f"{refused}: it has no `{identity.claim}` claim.")
    # The second test knows Entra ID behind a name of the company's own.
    if is_pairwise(identity) or (identity.claim == "sub" and "tid" in claims and _differ(claims, "oid", "sub")):
        raise Denied(f"{refused}. {PAIRWISE}")
    if identity.claim == "email" and claims.get("email_verified") is not True:
        raise Denied(f"{refused}: its issuer has not verified the e-mail address.")
    return identity.prefix + checked_name(f"The token's {identity.claim}", claims[identity.claim])


def _verified(token: str, keys: list[jwt.PyJWK], identity: Identity) -> dict[str, Any]:
    for key in keys:
        with suppress(jwt.InvalidSignatureError):
            return jwt.decode(
                token,
                key.key,
                algorithms=[key.algorithm_name],
                issuer=identity.issuer,
                audience=identity.audience,
                leeway=CLOCK_LEEWAY_SECONDS,
                options={"require": ["exp", "iss", "aud"]},
            )
    raise jwt.InvalidSignatureError


def _sign_of_another_kind(header: dict[str, Any], claims: dict[str, Any], identity: Identity) -> str | None:
    """The claim that gives away an issuer's other tokens, which an agent may hold (RFC 8725 3.12; OIDC Core 3.1.3.7).

    No claim marks an ID token as one, so this can only look for the marks of the others.
    """
    client, subject = identity.audience, claims.get("sub")
    if str(header.get("typ", "jwt")).lower().removeprefix("application/") not in ("jwt", "id_token+jwt"):
        return "typ"
    expected = _KINDS | {"azp": client, "client_id": client}
    signs = [name for name in _NEVER_IN_AN_ID_TOKEN if name in claims]
    if claims.get("appid") == client and any(name in claims for name in _ONLY_IN_AN_ID_TOKEN):
        signs = [name for name in signs if name not in _COPIED_BY_AD_FS]
    signs += (name for name, value in expected.items() if claims.get(name, value) != value)
    if claims["aud"] not in (client, [client]) and "azp" not in claims:
        signs.append("aud")
    if subject == client or (_ENTRA_ID.match(identity.issuer) and subject and subject == claims.get("oid")):
        signs.append("sub")  # An application's token for itself.
    return signs[0] if signs else None


def _differ(claims: dict[str, Any], one: str, other: str) -> bool:
    return one in claims and claims[one] != claims.get(other)
