"""A second copy of the evidence, which another service keeps. This is all that the gate knows of one."""

from contextlib import AbstractContextManager
from typing import Protocol

from msgspec import Struct

from spanseal.evidence.events import Draft, Event
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import Header
from spanseal.evidence.refusals import Refusal
from spanseal.ledger.transaction import Transaction


class Opening(Struct, frozen=True):
    """A decision that is ready to enter the ledger."""

    decision_id: str
    workspace_id: str
    draft: Draft
    seed: bytes
    mirrored: bool = False
    mirror_error: str | None = None

    def write(self, tx: Transaction) -> Event:
        return tx.create(self.decision_id, self.workspace_id, self.draft, self.seed, in_core=self.mirrored)


class Mirror(Protocol):
    """Only `register_keyed`, `require`, `catch_up`, `confirm` and `fetch_review` raise `LedgerUnavailable`."""

    name: str
    is_on: bool

    def mark(self, header: Header) -> Header:
        """The header of a decision that is due to the mirror."""

    async def register(self, opening: Opening, *, needed: bool = False) -> Opening:
        """Gives the mirror a first event ahead of the ledger, since it chooses the decision's id.

        While it is away, the local id stays. Only an opening that is `needed` for a tool to run tries it even then.
        """

    def register_keyed(self, opening: Opening, key: str) -> Opening:
        """As `register`, under an idempotency key that is new to the ledger. Raises `Denied` if the mirror knows it."""

    def require(self, decision: Decision) -> None:
        """Refuses to continue a decision whose mirror this bridge lacks."""

    async def catch_up(self, decision: Decision, run_id: str | None) -> Refusal | None:
        """Levels both copies of an earlier decision, so that an outage is met before its one use is spent."""

    async def confirm(self, decision_id: str, event_id: str) -> None:
        """Returns once the mirror has the event that admits a call."""

    async def share(self, decision_id: str) -> None:
        """Sends a decision now if the mirror is there, and otherwise later."""

    async def fetch_review(self, decision_id: str, *, only_if_fatal: bool = False, needed: bool = False) -> None:
        """Records an answer that was given in the mirror's own queue. Unless it is `needed`, a failure is logged.

        A fatal answer ends the call: it is a rejection, or it fails the terms and the mirror takes no other.
        """

    async def watch(self, decision_id: str) -> None:
        """Fetches that review from time to time, until it is cancelled."""

    def alone(self, name: str) -> AbstractContextManager[None]:
        """Keeps out everyone who shares the ledger and the mirror, and asks for the same name."""

    def close(self) -> None: ...
