"""A token issuer's key, and a policy that trusts it."""

import json
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

from support.world import POLICY

KEY, OTHER_KEY = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
ISSUER = "https://login.example"
IDENTITY = f"identity: {{issuer: '{ISSUER}', audience: approvals, jwks: 'jwks.json', prefix: 'user:'}}\n"
VERIFIED = POLICY.replace("effect: ask", "effect: ask, assurance: verified") + IDENTITY


def token(key=KEY, algorithm="ES256", kid="one", header_typ="JWT", **changes):
    claims = {"iss": ISSUER, "aud": "approvals", "sub": "dana", "exp": time.time() + 3600} | changes
    present = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(present, key, algorithm, {"typ": header_typ} | ({"kid": kid} if kid else {}))


def publish_keys(folder):
    public = jwt.algorithms.ECAlgorithm.to_jwk(KEY.public_key(), as_dict=True) | {"kid": "one"}
    symmetric = {"kty": "oct", "k": "c2hhcmVk" * 6, "kid": "shared"}
    (folder / "jwks.json").write_text(json.dumps({"keys": [public, symmetric]}), encoding="utf-8-sig")
