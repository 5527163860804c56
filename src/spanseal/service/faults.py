"""What a client is told of a fault. Paths, hosts and the policy's text go only to the gate's log."""

import logging

from msgspec.structs import replace

from spanseal.approvals.key_sets import BadKeySet
from spanseal.errors import Busy, LedgerUnavailable, NotAccepted, SpansealError
from spanseal.protocol.messages import Health
from spanseal.protocol.wire import Failure

_NO_LEDGER = "The gate cannot use its ledger, its keys or LoopGrid Core. Its log says why."
_NO_KEY_SET = "The gate cannot use the issuer's keys. Its log says why."
_STALE_POLICY = "The gate could not reload a policy file. Its log says why."

log = logging.getLogger("spanseal")


def failure(error: SpansealError, ledger_name: str) -> Failure:
    if isinstance(error, LedgerUnavailable | BadKeySet) and not isinstance(error, Busy | NotAccepted):
        log.error("A request failed. %s", error)
        message = _NO_KEY_SET if isinstance(error, BadKeySet) else _NO_LEDGER
    else:
        message = str(error).replace(f"The ledger {ledger_name}", "The gate's ledger")
    return replace(Failure.of(error), message=message)


def health(found: Health) -> Health:
    for cause in (*found.problems, *found.warnings):
        log.error("The gate's health check found a fault. %s", cause)
    problems, warnings = (_NO_LEDGER,) if found.problems else (), (_STALE_POLICY,) if found.warnings else ()
    return Health(found.ok, problems, warnings, found.queued)
