"""Issues warrants. What one will say is settled with its call's admission, and it is signed once that is on disk."""

from msgspec import Struct

from spanseal.evidence.canonical import Json, label
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.names import UNKNOWN_AGENT
from spanseal.evidence.warrants import LIFETIME_SECONDS, WarrantKey, arguments_digest
from spanseal.gate.admit import Attempt
from spanseal.ledger.keyring import Secret
from spanseal.ledger.transaction import Transaction
from spanseal.protocol.messages import Authorize


class Promise(Struct, frozen=True):
    """A warrant's claims, but for its lifetime and its arguments."""

    claims: Json
    context: Json


def promise(tx: Transaction, decision: Decision, attempt: Attempt, request: Authorize) -> Promise:
    """`decision` has just admitted the call."""
    is_one_of_several = (decision.header.max_calls or 1) > 1
    claims = {
        "iat": int(tx.clock.now.timestamp()),
        "aud": attempt.audiences[0] if len(attempt.audiences) == 1 else list(attempt.audiences),
        "txn": f"{decision.decision_id}.{decision.requests}" if is_one_of_several else decision.decision_id,
        "sub": attempt.subject,
        "req_wl": attempt.agent or UNKNOWN_AGENT,
        "scope": label(attempt.tool.name),
    }
    context = {
        "workspace": attempt.workspace_id,
        "client": decision.header.client,
        "server": attempt.tool.server and label(attempt.tool.server),
        "policy_sha256": getattr(attempt.ruling, "policy_sha256", None),
        "approved_by": [review.reviewer for review in decision.approvals if review.reviewer],
        "trace_id": request.trace.trace_id,
    }
    return Promise(_given(claims), _given(context))


def issue(promised: Promise, key: WarrantKey, secret: Secret, request: Authorize) -> str:
    """The same for a repeated request."""
    salt = secret.derive(f"warrant/{promised.claims['txn']}").hex()[:32]
    bound = {"salt": salt, "arguments_sha256": arguments_digest(salt, request.arguments and request.arguments.value)}
    expires = promised.claims["iat"] + LIFETIME_SECONDS
    return key.sign(promised.claims | {"exp": expires, "tctx": promised.context | bound})


def _given(claims: Json) -> Json:
    return {name: value for name, value in claims.items() if value is not None}
