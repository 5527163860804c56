"""The transaction around `admit`: it reads the state that a call needs, and signs the outcome."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import msgspec
from msgspec.structs import replace

from spanseal.evidence import refusals
from spanseal.evidence.canonical import Json, canonical, encode, label, plain
from spanseal.evidence.commitments import digest_of
from spanseal.evidence.events import POLICY_EVALUATED, REQUESTED, Actor, Draft, new_id, timestamp
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.names import UNKNOWN_AGENT
from spanseal.evidence.payloads import ALLOWED, ALSO_MATCHED, APPROVAL_REQUIRED, BLOCKED
from spanseal.evidence.refusals import Refusal
from spanseal.evidence.warrants import WarrantKey
from spanseal.gate import host, limits, pins, warrants
from spanseal.gate.admit import Allow, Ask, Attempt, Refuse, State, admit, asking, overlooks_pin
from spanseal.gate.memory import Memory, Ruled
from spanseal.gate.open_calls import Held
from spanseal.gate.session import Session
from spanseal.ledger.mirror import Opening
from spanseal.ledger.state import approvals, facts, halts, history, parameters, paused, retained, warrant_key
from spanseal.ledger.transaction import Transaction
from spanseal.ledger.writer import Query
from spanseal.policy.combined import Policies, other_matches
from spanseal.policy.facts import VOUCHED
from spanseal.policy.protocol import Ruling
from spanseal.policy.results import Due
from spanseal.protocol.messages import FOREVER, Authorize, Verdict

_OUR_OWN = Ruling("deny", policy_id="spanseal")


@dataclass(kw_only=True, repr=False)
class Admission:
    """One call, with all that is known of it outside the ledger. `record` is the writer's job."""

    session: Session
    policies: Policies
    request: Authorize
    attempt: Attempt
    ruled: Ruled
    due: tuple[Due, ...]
    memory: Memory
    earlier: str | None
    deferred_as: tuple[str, ...] = ()
    notes_tool: bool = False  # Whether the ledger may lack this definition of the tool.
    opening: Opening | None = None  # Of a new decision, if the mirror has had it already.
    refused: Refuse | None = None  # A refusal that stands, whatever the ledger holds by now.
    warrant_key: WarrantKey | None = None

    def __post_init__(self) -> None:
        self.call, self.trace, arguments = self.ruled.call, self.request.trace, self.request.arguments
        self.encoded = arguments.encoded if arguments else None  # None if they have no canonical form.
        self._ruling = self.attempt.ruling if isinstance(self.attempt.ruling, Ruling) else _OUR_OWN
        labels = self.request.labels if self.policies.reads_marks else ()  # For any sub-agent that the call runs.
        self._marks = tuple({*labels, *(each.mark for each in self.due if each.mark)}) if labels or self.due else ()
        about = self.memory.account, self.call.tool, self.encoded or b"", self._ruling.charges
        self._is_unpinned = False
        self._shares = tuple(limits.shares(self.session.writer.secret, *about)) if self._ruling.charges else ()

    def record(self, tx: Transaction) -> Held | None:
        """None if the ruling rests on history, facts or an approval that changed since, and must be made anew."""
        earlier, reads = self.session.own(tx, self.earlier) if self.earlier else None, self.ruled.reads
        if self.deferred_as and not self.refused and _id_of(approvals.deferred(tx, self.deferred_as)) != self.earlier:
            return None
        if self.deferred_as and earlier and earlier.is_unanswered:  # Asking again adds nothing to the record.
            return self._held(tx, earlier, Ask(), None)
        is_settled = self.refused or (self.opening and self.attempt.mode != "enforce")
        can_change = any(reads) and self.memory.is_kept and not is_settled
        if can_change and self.ruled.recalled.is_outdated_by(self.memory.recall(tx, reads, asked_at(earlier))):
            return None
        lent = self._shares and limits.lend(tx, self._shares)
        state = self._state(tx, earlier)
        outcome = self.refused or admit(self.attempt, state)
        if isinstance(outcome, Allow) and self.attempt.audiences:  # Without the key, nothing is used up.
            self.warrant_key = warrant_key.take(tx.records, tx.keyring)
        if lent:
            limits.settle(tx, lent, taken_over=outcome == Allow())
        decision_id, event_id = earlier.decision_id if earlier else self._open(tx, outcome), None
        if isinstance(outcome, Allow) and self.opening and self.opening.mirror_error:
            outcome = Refuse(refusals.not_acknowledged(self.opening.mirror_error))
            self._note(tx, decision_id, outcome.refusal, "skipped")
        elif isinstance(outcome, Allow):
            event_id = self._let_in(tx, decision_id, state, outcome)
        elif earlier and isinstance(outcome, Refuse):
            ends = outcome.decision == "ends" and earlier.status == "pending" and not earlier.by_host
            self._note(tx, decision_id, outcome.refusal, "denied" if ends else None)
        elif isinstance(outcome, Ask) and outcome.lacking:
            self._note(tx, decision_id, outcome.lacking)
        return self._held(tx, tx.decision(decision_id), outcome, event_id)

    def ahead(self) -> list[Query]:
        """What `record` begins by reading."""
        wanted = (*(charge.limit for charge in self._ruling.charges), *self.policies.settings.meters)
        budgets = limits.ahead(self.session.writer.secret, self.memory.account, wanted)
        return [
            *halts.AHEAD,
            *approvals.ahead_of_deferred(self.deferred_as),
            *budgets,
            *self.memory.ahead(self.ruled.reads),
            *(paused.ahead(share.call) for share in self._shares),
        ]

    def foresee(self, tx: Transaction) -> Allow | Ask | Refuse:
        """For an observed call's first event, which holds its outcome, where a mirror must have that first."""
        return admit(self.attempt, self._state(tx, None))

    def first_event(self, outcome: Allow | Ask | Refuse | None, at: str | None = None) -> Opening:
        request, call, marks = self.request, self.call, dict[str, object]()
        if isinstance(outcome, Allow) and self.attempt.mode == "observe":
            marks = {"would_have": self._verdict(outcome.despite)}
        elif isinstance(outcome, Allow) and self.attempt.mode == "ungoverned":
            marks = {"ungoverned": "no_policy"}
        header = self.session.header(
            "tool",
            subject=call.subject,
            parent_decision_id=request.run.decision_id,
            proposed_by=request.proposed_by,
            **marks,
        )
        named = {"call_id": request.call_id, "server": call.server}
        return self.session.opening(
            header,
            call.agent,
            self.trace,
            model=request.model,
            action={"tool": call.tool} | {key: label(name) for key, name in named.items() if name},
            committed={"arguments": self.encoded, "claims": encode(call.claims) if call.claims else None},
            at=at,
        )

    def _held(self, tx: Transaction, decision: Decision, outcome: Allow | Ask | Refuse, event_id: str | None) -> Held:
        """An observed call takes and teaches only what it would have under enforcement."""
        refusal, counts, call = outcome.refusal if isinstance(outcome, Refuse) else None, outcome == Allow(), self.call
        teaches = counts and call.tool in self.policies.learns_from
        due = self.due if event_id else ()
        reads = teaches or bool(due and any(each.state == "reads result" for each in due))
        continues = self.earlier is not None and not decision.by_host
        verdict = verdict_on(
            decision,
            refusal,
            effect="refuse" if refusal else "allow" if event_id else "ask",
            can_still_run=isinstance(outcome, Refuse) and outcome.decision == "waits",
            reads_result=reads,
            screens_result=bool(due and any(each.screens for each in due)),
            unvouched=() if event_id else self._ruling.unvouched,
            resumed_from=decision.header.parent_decision_id or "" if continues else None,
        )
        is_warranted = event_id and self.attempt.audiences
        return Held(
            verdict=verdict,
            event_id=event_id,
            tool=call.tool,
            server=call.server,
            agent=call.agent,
            trace=self.trace,
            memory=self.memory,
            at=tx.clock,
            shares=self._shares if counts else (),
            claims=dict(call.claims) if reads else {},
            teaches=teaches,
            due=self.due,
            marks=self._marks,
            waits_in_place=self.request.wait_seconds is not None,
            promise=warrants.promise(tx, decision, self.attempt, self.request) if is_warranted else None,
        )

    def _state(self, tx: Transaction, earlier: Decision | None) -> State:
        state = State(halts=halts.in_force(tx), earlier=earlier, clock=tx.clock)
        if earlier:
            same = (
                host.is_declared(tx, earlier, self.request)
                if earlier.by_host
                else approvals.are_committed(tx, earlier, self.encoded)
            )
            state = replace(state, same_arguments=same, restored_since=tx.predates_restore(earlier.decision_id))
        if self._ruling.effect == "deny" or self.attempt.flaw:
            return state
        settings, tool = self.policies.settings, self.request.tool
        pin = pins.check(tx, self.attempt.workspace_id, tool) if pins.applies(settings, tool) else "accepted"
        is_limited = self._ruling.charges or settings.meters
        budgets = limits.look(tx, self.memory.account, self._ruling.charges, settings.meters) if is_limited else ()
        state = replace(state, pin=pin, budgets=budgets)
        self._is_unpinned = pin != "accepted" and overlooks_pin(self.attempt, state)
        return state

    def _verdict(self, refusal: Refusal | None) -> Json:
        ruling = asking(self.attempt) or self._ruling
        verdict: Json = {
            "decision": BLOCKED if refusal else APPROVAL_REQUIRED if ruling.effect == "ask" else ALLOWED,
            "rule_id": refusal.rule_id if refusal else label(ruling.rule_id),
            "reason": refusal.reason if refusal else label(ruling.reason),
            "policy_id": label(ruling.policy_id),
            "version": label(ruling.version),
            "policy_sha256": ruling.policy_sha256,
        }
        if self._ruling.also_matched or self._is_unpinned or verdict["rule_id"] != self._ruling.rule_id:
            verdict |= self._also_matched(verdict["rule_id"])
        if self.ruled.marks:
            verdict["marks"] = sorted(self.ruled.marks)
        if self._ruling.unvouched:
            verdict["unvouched"] = list(self._ruling.unvouched)
        return verdict | {"facts_from": self.ruled.facts_from} if self.ruled.facts_from else verdict

    def _also_matched(self, rule_id: str | None) -> Json:
        rulings = [] if self._ruling is _OUR_OWN or not self.policies.members else [self._ruling]
        others = {*map(label, other_matches(None, rulings)), *([refusals.PINS] if self._is_unpinned else ())}
        return {ALSO_MATCHED: names} if (names := sorted(name for name in others if name != rule_id)) else {}

    def _open(self, tx: Transaction, outcome: Allow | Ask | Refuse) -> str:
        """Writes a new decision's first event and, unless the call is only observed, its verdict."""
        now = tx.now
        opening = self.opening or self.first_event(outcome, now)
        decision_id = opening.decision_id
        opening.write(tx)
        self._retain(tx, decision_id, opening.draft.event_id)
        if self.notes_tool:
            parameters.note(tx, opening.workspace_id, self.call.agent, self.call.tool, self.request.tool.schema.value)
        if not tx.decision(decision_id).enforced:
            if isinstance(outcome, Refuse):  # A halt came after the mirror had the first event.
                self._note(tx, decision_id, outcome.refusal, "denied")
            return decision_id
        payload = self._verdict(outcome.refusal if isinstance(outcome, Refuse) else None) | self.trace.payload()
        held = approvals.Circumstances(dict(self.call.claims))
        if isinstance(outcome, Ask) and (ruling := asking(self.attempt)):
            expires = timedelta(seconds=min(ruling.expires.total_seconds(), self.request.wait_seconds or FOREVER))
            terms = ruling.terms(timestamp(tx.clock.now + expires), self.request.tool.schema_sha256)
            payload["approval_terms"] = plain(msgspec.to_builtins(terms))
            read = [*self.ruled.reads.facts, *[VOUCHED] * self.ruled.reads.vouched]
            facts.keep(tx, self.memory.scopes(tx.secret, read), now, terms.expires_at)
            if any(need.when for need in terms.needs):
                held = replace(held, history=self.call.history, facts=dict(self.call.facts))
        elif isinstance(outcome, Allow) and self.request.approved_by_application:
            payload["approved_by"] = "application"
        actor = Actor("policy", payload["policy_id"])
        tx.append(decision_id, Draft(POLICY_EVALUATED, actor, payload, occurred_at=now))
        if isinstance(outcome, Ask) or self.request.always_ask:
            approvals.hold(
                tx,
                decision_id,
                self.deferred_as[0] if self.deferred_as else occurrence_key(self.memory, self.request.occurrence_id),
                self.encoded,
                held,
            )
        return decision_id

    def _let_in(self, tx: Transaction, decision_id: str, state: State, outcome: Allow) -> str:
        call, earlier, salts, event_id = self.call, state.earlier, tx.salts(decision_id), new_id("evt")
        # Observed totals move as they would have, so that later calls get the verdicts that enforcing would give.
        if state.budgets and not outcome.despite:
            limits.spend(tx, self.memory.account, state.budgets)
        history.expect(tx, self.memory.histories, call.tool)
        self.memory.expect_marks(tx, self._marks)
        payload = self.trace.payload(tool=call.tool)
        if earlier:  # It was judged again, perhaps under another policy and with other claims.
            payload["bridge_policy"] = self._verdict(outcome.despite)
            if call.claims:
                payload["claims_commitment"] = salts.commit(event_id, "claims", encode(call.claims))
        if earlier and earlier.by_host and self.encoded:
            payload |= {"arguments_commitment": salts.commit(event_id, "arguments", self.encoded)}
            payload |= {"subject": call.subject} if call.subject else {}
            self._retain(tx, decision_id, event_id)
        elif earlier:
            approvals.release(tx, decision_id)
            payload |= {"run_decision_id": run_id} if (run_id := self.request.run.decision_id) else {}
        actor = Actor("agent", call.agent or UNKNOWN_AGENT)
        tx.append(decision_id, Draft(REQUESTED, actor, payload, event_id, tx.now))
        return event_id

    def _note(self, tx: Transaction, decision_id: str, refusal: Refusal, status: str | None = None) -> None:
        """Records an attempt that did not run. With a `status`, that ends the decision."""
        event_id, call = new_id("evt"), self.call
        committed = tx.salts(decision_id).commit(event_id, "arguments", self.encoded) if self.encoded else None
        about = {"tool": call.tool, "subject": call.subject, "arguments_commitment": committed, "status": status}
        tx.append(decision_id, replace(refusal.incident(self.trace, **about), event_id=event_id))
        if status:
            approvals.release(tx, decision_id)

    def _retain(self, tx: Transaction, decision_id: str, event_id: str) -> None:
        settings = self.policies.settings
        if settings.retain and self.encoded and (lifetime := settings.retention(self.call.tool)):
            retained.keep(tx, decision_id, event_id, self.encoded, timestamp(tx.clock.now + lifetime))


def asked_at(earlier: Decision | None) -> str | None:
    """Since when a call has waited, if it is one for which facts were kept."""
    return earlier.ruled_at if earlier and not earlier.by_host else None


def occurrence_key(memory: Memory, occurrence_id: str | None) -> str | None:
    """Some providers choose a call's id, so it is unique only within its conversation."""
    return f"{memory.conversations[-1]}/{label(occurrence_id)}" if memory.conversations and occurrence_id else None


def deferral_keys(session: Session, request: Authorize, memory: Memory) -> tuple[str, ...]:
    """All that makes it the same call: under this client's name, then under none, as from before the gate service."""
    if not (request.defer and request.arguments) or request.under or session.caller.observe:
        return ()
    caller, tool = session.caller, request.tool
    who = [caller.workspace_id, request.subject, request.agent, memory.conversations[-1:], request.folder]
    what = [tool.server, tool.name, tool.description, tool.schema_sha256]
    # Each part is a whole JSON value, so none can run into the next.
    call = digest_of(
        canonical(who + what) + (tool.extras.encoded if tool.extras else b"null") + request.arguments.encoded
    )
    clients = dict.fromkeys([caller.name, None])
    return tuple(approvals.DEFERRED + session.writer.secret.derive(f"{call}/{client!r}").hex() for client in clients)


def _id_of(decision: Decision | None) -> str | None:
    return decision.decision_id if decision else None


def verdict_on(decision: Decision, refusal: Refusal | None, **fields: Any) -> Verdict:
    would_have = decision.header.would_have or {}
    rule_id = (refusal and refusal.rule_id) or (decision.ruling or would_have).get("rule_id")
    return Verdict(
        decision_id=decision.decision_id,
        refusal=refusal,
        enforced=decision.enforced,
        verdict=decision.verdict,
        would_have=would_have.get("decision"),
        rule_id=str(rule_id) if rule_id else None,
        ungoverned=bool(decision.header.ungoverned),
        **fields,
    )
