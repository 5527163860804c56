"""A token issuer's key, and a policy that trusts it."""

from cryptography.hazmat.primitives.asymmetric import ec

from support.world import POLICY

KEY, OTHER_KEY = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
ISSUER = "https://login.example"
VERIFIED = POLICY.replace("effect: ask", "effect: ask, assurance: verified") + (
    f"identity: {{issuer: '{ISSUER}', audience: approvals, jwks: 'jwks.json', prefix: 'user:'}}\n"
)
