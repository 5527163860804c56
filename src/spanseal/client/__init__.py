"""The agent's side: scopes, runs, permits and spans. It holds no key, salt, SQL or policy."""
