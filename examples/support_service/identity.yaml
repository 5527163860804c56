# Who signs managers in to the inbox. Put your own provider here: docs/inbox.md has Entra ID, Okta and Keycloak.
id: sign-in
default: allow  # No opinion. The strictest ruling wins, so ../payments.yaml decides.
identity:
  issuer: https://login.example.com
  jwks: https://login.example.com/jwks
  audience: spanseal-inbox
  claim: sub
  prefix: "user:"
