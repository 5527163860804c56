"""The transaction around `admit`: it reads the state that a call needs, and signs the outcome."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from spanseal.evidence import refusals
from spanseal.evidence.canonical import Json, encode, label, plain
from spanseal.evidence.clock import Clock
from spanseal.evidence.commitments import Salts
from spanseal.evidence.events import POLICY_EVALUATED, REQUESTED, Actor, Draft, new_id, timestamp
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.names import UNKNOWN_AGENT
from spanseal.evidence.payloads import ALLOWED, APPROVAL_REQUIRED, BLOCKED, Trace
from spanseal.evidence.refusals import Refusal
from spanseal.gate import limits, pins
from spanseal.gate.admit import Allow, Ask, Attempt, Refuse, State, admit, asking
from spanseal.gate.declared import is_declared
from spanseal.gate.memory import Memory, Recalled
from spanseal.gate.proposal import Proposal
from spanseal.gate.recorder import Recorder
from spanseal.gate.runs import Run
from spanseal.gate.shares import Shares
from spanseal.ledger.mirror import Opening
from spanseal.ledger.state import approvals, facts, halts, retained
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Query
from spanseal.policy.combined import Policies, Reads
from spanseal.policy.protocol import Call, Charge, Ruling

_OUR_OWN = Ruling("deny", policy_id="spanseal")


class Signed(Struct, frozen=True):
    """An outcome, once it is in the ledger."""

    outcome: Allow | Ask | Refuse
    decision: Decision
    salts: Salts
    request_id: str | None = None  # The event that admits the call.
    charged_at: Clock | None = None


@dataclass(slots=True, kw_only=True)
class Admission:
    """One call, with all that is known of it outside the ledger. `record` is the writer's job."""

    recorder: Recorder
    policies: Policies
    proposal: Proposal
    attempt: Attempt
    call: Call
    encoded: bytes | None = field(repr=False)  # None if the arguments have no canonical form.
    run: Run | None
    trace: Trace
    request: str | None
    earlier: str | None
    memory: Memory
    reads: Reads
    recalled: Recalled
    facts_from: list[str]
    opening: Opening | None = None  # Of a new decision, if the mirror has had it already.
    refused: Refuse | None = None  # A refusal that stands, whatever the ledger holds by now.

    @property
    def account(self) -> limits.Account:
        return limits.Account(self.attempt.workspace_id, self.call.subject, self.run.tree.id if self.run else None)

    @property
    def shares(self) -> Shares:
        return Shares.of(self.recorder.writer.secret, self.account, self.call.tool, self.encoded, self._ruling.charges)

    def record(self, tx: Transaction) -> Signed | None:
        """None if the ruling rests on history or facts that have changed since, so that it must be made anew."""
        self.memory.forget()
        earlier = tx.decision(self.earlier) if self.earlier else None
        if any(self.reads) and not self.refused and not (self.opening and self.attempt.mode != "enforce"):
            current = self.memory.recall(tx, self.reads, asked_at(earlier))
            if self.recalled.is_outdated_by(current):
                return None
        lent = (shares := self.shares).lend(tx)
        state = self._state(tx, earlier)
        outcome = self.refused or admit(self.attempt, state)
        shares.settle(tx, lent, taken_over=outcome == Allow())
        decision_id = earlier.decision_id if earlier else self._open(tx, state, outcome)
        if isinstance(outcome, Allow) and self.opening and self.opening.mirror_error:
            outcome = Refuse(refusals.not_acknowledged(self.opening.mirror_error))
            self._note(tx, decision_id, outcome.refusal, "skipped")
        elif isinstance(outcome, Allow):
            return self._let_in(tx, decision_id, state, outcome)
        elif earlier and isinstance(outcome, Refuse):
            ends = outcome.decision == "ends" and earlier.status == "pending" and not earlier.by_host
            self._note(tx, decision_id, outcome.refusal, "denied" if ends else None)
        elif isinstance(outcome, Ask) and outcome.lacking:
            self._note(tx, decision_id, outcome.lacking)
        return Signed(outcome, tx.decision(decision_id), tx.salts(decision_id))

    def ahead(self) -> list[Query]:
        """What `record` begins by reading."""
        wanted = (*(charge.limit for charge in self._ruling.charges), *self.policies.settings.meters)
        return [*halts.AHEAD, *limits.ahead(self.recorder.writer.secret, self.account, wanted), *self.shares.ahead()]

    def foresee(self, tx: Transaction) -> Allow | Ask | Refuse:
        """For an observed call's first event, which holds its outcome, where a mirror must have that first."""
        return admit(self.attempt, self._state(tx, None))

    def first_event(self, outcome: Allow | Ask | Refuse | None, at: str | None = None) -> Opening:
        run, call, marks = self.run, self.call, dict[str, object]()
        if isinstance(outcome, Allow) and self.attempt.mode == "observe":
            marks = {"would_have": self._verdict(outcome.despite)}
        elif isinstance(outcome, Allow) and self.attempt.mode == "ungoverned":
            marks = {"ungoverned": "no_policy"}
        proposer = run.last_reply if run else None
        header = self.recorder.header(
            "tool",
            subject=call.subject,
            parent_decision_id=run.decision_id if run else None,
            proposed_by=proposer.event_id if proposer else None,
            **marks,
        )
        return self.recorder.opening(
            header,
            call.agent or UNKNOWN_AGENT,
            self.trace,
            self.recorder.new_salts(),
            model=proposer.model if proposer else None,
            action={"tool": call.tool} | ({"call_id": label(self.proposal.call_id)} if self.proposal.call_id else {}),
            committed={"arguments": self.encoded, "claims": encode(call.claims) if call.claims else None},
            at=at,
        )

    def take_back(self, tx: Transaction, signed: Signed, refusal: Refusal) -> None:
        """If the call was admitted, records that it was never handed over, and frees what it had reserved."""
        self.memory.forget()
        decision_id = signed.decision.decision_id
        if signed.request_id and tx.holds(decision_id, signed.request_id):
            tx.append(decision_id, refusal.incident(self.trace, tool=self.call.tool, status="skipped"))
            self.memory.never_started(tx, self.call.tool)
            if signed.charged_at:
                refunds = (Charge(each.limit, each.amount.copy_negate()) for each in self._ruling.charges)
                limits.charge(tx, self.account, refunds, signed.charged_at)

    @property
    def _ruling(self) -> Ruling:
        return self.attempt.ruling if isinstance(self.attempt.ruling, Ruling) else _OUR_OWN

    def _state(self, tx: Transaction, earlier: Decision | None) -> State:
        state = State(halts=halts.in_force(tx), earlier=earlier, clock=tx.clock)
        if earlier:
            same = (
                is_declared(tx, earlier, self.proposal, self.call.args)
                if earlier.by_host and self.encoded
                else approvals.are_committed(tx, earlier, self.encoded)
            )
            state = replace(state, same_arguments=same, restored_since=tx.predates_restore(earlier.decision_id))
        if self._ruling.effect == "deny" or self.attempt.flaw:
            return state
        settings, tool = self.policies.settings, self.proposal.tool
        pin = pins.check(tx, self.attempt.workspace_id, tool) if pins.applies(settings, tool) else "accepted"
        budgets = limits.look(tx, self.account, self._ruling.charges, settings.meters)
        return replace(state, pin=pin, budgets=budgets)

    def _verdict(self, refusal: Refusal | None) -> Json:
        ruling = asking(self.attempt) or self._ruling
        verdict = {
            "decision": BLOCKED if refusal else APPROVAL_REQUIRED if ruling.effect == "ask" else ALLOWED,
            "rule_id": refusal.rule_id if refusal else label(ruling.rule_id),
            "reason": refusal.reason if refusal else label(ruling.reason),
            "policy_id": label(ruling.policy_id),
            "version": label(ruling.version),
            "policy_sha256": ruling.policy_sha256,
        }
        return verdict | {"facts_from": self.facts_from} if self.facts_from else verdict

    def _open(self, tx: Transaction, state: State, outcome: Allow | Ask | Refuse) -> str:
        """Writes a new decision's first event and, unless the call is only observed, its verdict."""
        now = tx.now
        opening = self.opening or self.first_event(outcome, now)
        decision_id = opening.decision_id
        opening.write(tx)
        self._retain(tx, decision_id, opening.draft.event_id, tx.clock.now)
        if not tx.decision(decision_id).enforced:
            if isinstance(outcome, Refuse):  # A halt came after the mirror had the first event.
                self._note(tx, decision_id, outcome.refusal, "denied")
            return decision_id
        payload = self._verdict(outcome.refusal if isinstance(outcome, Refuse) else None) | self.trace.payload()
        held = approvals.Circumstances(dict(self.call.claims))
        if isinstance(outcome, Ask) and (ruling := asking(self.attempt)):
            expires = timedelta(seconds=min(ruling.expires.total_seconds(), self.proposal.wait_seconds))
            terms = ruling.terms(timestamp(tx.clock.now + expires), self.proposal.tool.schema_sha256)
            payload["approval_terms"] = plain(msgspec.to_builtins(terms))
            facts.keep(tx, self.memory.scopes(self.reads.facts), now, terms.expires_at)
            if any(need.when for need in terms.needs):
                held = replace(held, history=self.call.history, facts=dict(self.call.facts))
        elif isinstance(outcome, Allow) and self.proposal.approved_by_application:
            payload["approved_by"] = "application"
        actor = Actor("policy", payload["policy_id"])
        tx.append(decision_id, Draft(POLICY_EVALUATED, actor, payload, occurred_at=now))
        if isinstance(outcome, Ask) or self.proposal.always_ask:
            approvals.hold(tx, decision_id, self.request, self.encoded, held)
        return decision_id

    def _let_in(self, tx: Transaction, decision_id: str, state: State, outcome: Allow) -> Signed:
        call, earlier, salts, event_id = self.call, state.earlier, tx.salts(decision_id), new_id("evt")
        # Observed totals move as they would have, so that later calls get the verdicts that enforcing would give.
        if not outcome.despite:
            limits.spend(tx, self.account, state.budgets)
        self.memory.expect(tx, call.tool)
        payload = self.trace.payload(tool=call.tool)
        if earlier:  # It was judged again, perhaps under another policy and with other claims.
            payload["bridge_policy"] = self._verdict(outcome.despite)
            if call.claims:
                payload["claims_commitment"] = salts.commit(event_id, "claims", encode(call.claims))
        if earlier and earlier.by_host and self.encoded:
            payload |= {"arguments_commitment": salts.commit(event_id, "arguments", self.encoded)}
            payload |= {"subject": call.subject} if call.subject else {}
            self._retain(tx, decision_id, event_id, tx.clock.now)
        elif earlier:
            approvals.release(tx, decision_id)
            payload |= {"run_decision_id": self.run.decision_id} if self.run and self.run.decision_id else {}
        actor = Actor("agent", call.agent or UNKNOWN_AGENT)
        tx.append(decision_id, Draft(REQUESTED, actor, payload, event_id, tx.now))
        return Signed(outcome, tx.decision(decision_id), salts, event_id, None if outcome.despite else tx.clock)

    def _note(self, tx: Transaction, decision_id: str, refusal: Refusal, status: str | None = None) -> None:
        """Records an attempt that did not run. With a `status`, that ends the decision."""
        event_id, call = new_id("evt"), self.call
        committed = tx.salts(decision_id).commit(event_id, "arguments", self.encoded) if self.encoded else None
        about = {"tool": call.tool, "subject": call.subject, "arguments_commitment": committed, "status": status}
        tx.append(decision_id, replace(refusal.incident(self.trace, **about), event_id=event_id))
        if status:
            approvals.release(tx, decision_id)

    def _retain(self, tx: Transaction, decision_id: str, event_id: str, now: datetime) -> None:
        if self.encoded and (lifetime := self.policies.settings.retention(self.call.tool)):
            retained.keep(tx, decision_id, event_id, self.encoded, timestamp(now + lifetime))


def asked_at(earlier: Decision | None) -> str | None:
    """Since when a call has waited, if it is one for which facts were kept."""
    return earlier.ruled_at if earlier and not earlier.by_host else None
