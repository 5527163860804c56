"""Drives real bridges on one ledger through seeded steps, and holds them to `support.model` after each.

The seed fixes every choice and the clock. Where workers race, they make the same call, so who wins changes nothing.
"""

import asyncio
import math
import random
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import time_machine

from spanseal import Bridge, Denied, LedgerUnavailable, NotRecorded
from spanseal.bridge import parts_of
from spanseal.client.permit import UNDER_WAY, Permit
from spanseal.client.proposal import Proposal, Tool, Waiting
from spanseal.context import blocking
from spanseal.errors import BadInput
from spanseal.gate import sweeping
from spanseal.ledger.database import Interrupted
from spanseal.policy import live
from spanseal.protocol.messages import Flush, GetApproval

from support.model import APPROVAL_LASTS, FACT_LASTS, WINDOW, Call, Halt, Model, Request, Terms

BEGINNING = datetime(2030, 1, 1, tzinfo=UTC)
CANARY = "zorkmid"
WORKSPACES = ("acme", "acme", "acme", "globex")
SUBJECTS = ("alice", "bob")
# Each step, and how often it is taken.
STEPS = {"call": 26, "race": 5, "end": 8, "review": 20, "resume": 15, "wait": 4}
STEPS |= {"halt": 3, "reload": 2, "restart": 1, "erase": 2}


@dataclass
class Fault:
    """A commit goes wrong. The writer tries again if it is `brief`, and otherwise tells the caller."""

    lands: bool
    brief: bool
    hit: str | None = None  # The decision that was being written.

    @property
    def is_told(self):
        return bool(self.hit) and not self.brief

    @property
    def loses_all(self):
        return self.is_told and not self.lands


class Worker:
    def __init__(self, world, number):
        self.world, self.name, self.workspace = world, f"worker {number}", WORKSPACES[number]
        self.path = world.folder / f"policy-{number}.yaml"
        self.permits = []
        self.fault, self.has_posted = None, False
        self.write(Terms())
        self.start()

    def write(self, terms, text=None):
        self.terms = terms
        (draft := self.path.with_suffix(".new")).write_text(text or terms.text)
        draft.replace(self.path)

    def start(self):
        world = self.world
        self.bridge = Bridge(self.path, world.ledger, keys=world.keys, workspace_id=self.workspace, reload=True)
        self.client, _ = parts_of(self.bridge)
        self.policies, self.writer = self.bridge._embedded.policies, self.bridge._embedded.writer
        self.writer.flush()
        tx = self.writer._transaction
        transaction = tx.database.transaction

        def strike(lands, before):
            fault, event = self.fault, tx.last_event
            # Only the step's own write, and not a run's or a sweep's, which may or may not share its commit.
            is_own = event and event is not before and event.body.payload.keys() & {"tool", "decision", "reviewer"}
            if fault and not fault.hit and fault.lands == lands and is_own:
                fault.hit = event.body.decision_id
                raise (Interrupted if fault.brief else LedgerUnavailable)("The simulation lost a commit.")

        @contextmanager
        def faulty(*arguments, **options):
            before = tx.last_event
            with transaction(*arguments, **options):
                yield
                strike(False, before)
            strike(True, before)

        tx.database.transaction = faulty

    async def approval(self, decision_id):
        return await self.client.gate.ask(GetApproval(decision_id=decision_id))

    def settle(self):
        """Ends any fault, and waits until what was posted can be read."""
        self.fault = None
        if self.has_posted:
            blocking(self.client.gate.ask(Flush()))
            self.has_posted = False

    def crash(self):
        """Its admitted calls never end."""
        for permit, _ in self.permits:
            del UNDER_WAY[permit]
        self.permits = []
        self.bridge.close()

    async def authorize(self, call, decision_id=None):
        """A `Permit`, `Waiting`, or the error."""
        self.has_posted = True
        proposal = Proposal(Tool(call.tool), arguments_of(call), resumed=bool(decision_id), decision_id=decision_id)
        with self.bridge.acting_for(call.subject, claims={"team": CANARY}):
            async with self.bridge.run(call.agent, call.conversation):
                try:
                    return await self.client.authorize(proposal)
                except (Denied, LedgerUnavailable) as error:
                    return error


def arguments_of(call):
    return {"order": call.order, "amount": call.amount, "note": CANARY}


def effect_of(outcome):
    return {Permit: "runs", Waiting: "waits", LedgerUnavailable: "unavailable"}.get(type(outcome), "refused")


class Simulation:
    steps = STEPS

    def __init__(self, world, seed):
        self.world, self.seed = world, seed
        self.random = random.Random(seed)
        self.model = Model()
        self.story = []
        self.seen = Counter()  # The kinds of thing that have happened.
        self.workers = []
        self.calls = {}  # By decision.
        self.statuses = {}  # Of every call that was admitted.
        self.versions = {}  # Of the policy that each new call was judged by.
        self.looked_up = []
        self.watched = set()  # The requests that this step may have changed.
        self.reader = world.location.database(writable=False)

    async def run(self, steps):
        with (
            time_machine.travel(BEGINNING, tick=False) as self.clock,
            patch.multiple(live, POLL_SECONDS=0.02, STEADY_SECONDS=0),
            patch.object(sweeping, "SWEEP_INTERVAL_SECONDS", self.random.choice([0, math.inf])),
        ):
            try:
                self.workers.extend(Worker(self.world, number) for number in range(len(WORKSPACES)))
                for _ in range(steps):
                    await self._take_a_step()
                self._check_the_record()
            except Exception as error:
                error.add_note("\n".join(["The last steps:", *self.story[-25:]]))
                error.add_note(f"Replay it with: make simulate SEED={self.seed} STEPS={steps}")
                raise
            finally:
                self.reader.close()
                for worker in self.workers:
                    worker.crash()

    async def _take_a_step(self):
        (step,) = self.random.choices(list(self.steps), list(self.steps.values()))
        worker = self.random.choice(self.workers)
        wanted = {"review": "waiting", "resume": "approved"}.get(step)
        if wanted and not self._requests_that_are(wanted) and self.random.random() < 0.8:
            others = {"resume": "approved", "review": "waiting"}.items()
            step = next((other for other, state in others if self._requests_that_are(state)), "call")
        await getattr(self, f"_{step}")(worker)
        for each in self.workers:
            each.settle()
        self._pass_time(self.random.choice([0, 1]))
        await self._check_the_ledger()

    # Steps.

    async def _call(self, worker):
        call, fault = self._some_call(worker), self._some_fault(worker)
        self._tell(worker, "is asked for", call, fault)
        await self._compare(worker, call, await worker.authorize(call), None, fault)
        if worker.permits and self.random.random() < 0.7:
            await self._end(worker, -1)

    async def _resume(self, worker):
        if decision_id := self._some_request("approved"):
            call = self.model.requests[decision_id].call
            worker = self._usually_of(call.workspace, worker)
            slips = [{"subject": "carol"}, {"agent": "other"}, {"amount": call.amount + 1}]
            call = replace(call, workspace=worker.workspace, **self.random.choice([*slips, *[{}] * 15]))
            fault = self._some_fault(worker)
            self._tell(worker, "resumes", decision_id, call, fault)
            await self._compare(worker, call, await worker.authorize(call, decision_id), decision_id, fault)

    async def _race(self, worker):
        decision_id = self._some_request("approved") if self.random.random() < 0.5 else None
        call = self.model.requests[decision_id].call if decision_id else self._some_call(worker)
        if not decision_id and self.random.random() < 0.5:  # Only the first coupon of a conversation may run.
            call = replace(call, tool="coupon", conversation=f"race-{len(self.story)}")
        worker = self._usually_of(call.workspace, None)
        alike = [each for each in self.workers if (each.workspace, each.terms) == (worker.workspace, worker.terms)]
        racers = self.random.choices(alike, k=3)
        self._tell(worker, "and two others race for", decision_id, call)
        outcomes = await asyncio.gather(*(racer.authorize(call, decision_id) for racer in racers))
        results = sorted(zip(racers, outcomes, strict=True), key=lambda each: effect_of(each[1]) != "runs")
        for racer, outcome in results:
            await self._compare(racer, call, outcome, decision_id, None)
        for racer, outcome in results:
            if isinstance(outcome, Permit):
                await self._finish(*racer.permits.pop(), "succeeds", None)

    async def _end(self, worker, which=0):
        if worker.permits:
            how = self.random.choice([*["succeeds"] * 12, "fails", "is cancelled", "is dropped", "is changed"])
            worker.settle()
            worker.has_posted = True
            fault = self._some_fault(worker) if how == "succeeds" else None
            permit, call = worker.permits.pop(which)
            self._tell(worker, permit.decision_id, how, fault)
            await self._finish(permit, call, how, fault)

    async def _review(self, worker):
        answer = self.random.choice([*["approve"] * 10, "reject", "revoke"])
        if not (decision_id := self._some_request("approved" if answer == "revoke" else "waiting")):
            return
        request = self.model.requests[decision_id]
        strangers = [each for each in self.workers if each.workspace != request.call.workspace]
        worker = self._usually_of(request.call.workspace, self.random.choice(strangers))
        people = ["dana", "erin", "dana", "erin", "mallory", *SUBJECTS, *[None] * (answer == "revoke")]
        reviewer, fault, accepted = self.random.choice(people), self._some_fault(worker), False
        self._tell(worker, "hears", reviewer, answer, decision_id, fault)
        with suppress(Denied, BadInput, *[LedgerUnavailable] * bool(fault)):
            if answer == "revoke":
                worker.bridge.approvals.revoke(decision_id, reviewer=reviewer)
            else:
                worker.bridge.record_human_review(decision_id, reviewer=reviewer, approved=answer == "approve")
            accepted = True
        if not (fault and fault.loses_all) and self.model.review(request, worker.workspace, reviewer, answer):
            assert accepted != bool(fault and fault.is_told)
            self.seen[answer] += 1

    async def _wait(self, worker):
        seconds = self.random.choice([60, 600, 900, APPROVAL_LASTS - 1, FACT_LASTS - 600, WINDOW // 2])
        # Often up to the very second at which a request expires, or the one before.
        if (decision_id := self._some_request("approved")) and self.random.random() < 0.4:
            left = self.model.requests[decision_id].at + APPROVAL_LASTS - self.model.now
            seconds = max(left - self.random.choice([0, 2]), 0)
        self.story.append(f"{seconds} s pass")
        self._pass_time(seconds)

    async def _halt(self, worker):
        if self.model.halts and self.random.random() < 0.9:
            halt_id = self.random.choice(list(self.model.halts))
            self._command("halt", "--lift", halt_id)
            del self.model.halts[halt_id]
            return
        choose = self.random.choice
        scope = {"tool": choose([None, "refund"]), "subject": choose([None, *SUBJECTS])}
        scope["workspace"], lasts = choose([None, *WORKSPACES]), choose([None, 10, 600])
        flags = [f"--{name}={value}" for name, value in (scope | {"for": lasts and f"{lasts}s"}).items() if value]
        halt_id = self._command("halt", "--reason=Drill.", *flags)["decision_id"]
        self.model.halts[halt_id] = Halt(**scope, until=self.model.now + (lasts or math.inf))

    async def _reload(self, worker):
        """Often on one worker only, as in the middle of a deployment."""
        choose, policies = self.random.choice, worker.policies
        if self.random.random() < 0.2:
            self._tell(worker, "finds a broken policy")
            failed = policies.failed_reloads
            worker.write(worker.terms, f"default: allow\nrules: [{len(self.story)}")
            _wait_until(lambda: policies.failed_reloads > failed)
            return
        terms = Terms(len(self.story) + 2, choose([20, 50, 100]), choose([1, 2]), choose([150, 300, 900]))
        terms = replace(terms, refunds=self.random.random() < 0.9)
        for each in (reloading := choose([[worker], self.workers])):
            self._tell(each, "reloads", terms)
            each.write(terms)
        for each in reloading:
            _wait_until(lambda each=each: each.policies.current.files[0].text == terms.text.encode())
        self.seen["reload"] += 1

    async def _restart(self, worker):
        self._tell(worker, "restarts")
        worker.crash()
        worker.write(worker.terms)
        worker.start()
        self.seen["restart"] += 1

    async def _erase(self, worker):
        if not self.calls:
            return
        running = [permit.decision_id for each in self.workers for permit, _ in each.permits]
        decision_id = self.random.choice([*running, *list(self.calls)[-6:]])
        erased, flags, call = [decision_id], ["--decision", decision_id], self.calls[decision_id]
        if self.random.random() < 0.4:
            whose = call.workspace, call.subject
            erased = [name for name, each in self.calls.items() if (each.workspace, each.subject) == whose]
            flags = ["--workspace", call.workspace, "--subject", call.subject]
        self._command("erase", *flags)
        self.model.erase(erased)
        self.seen["erase"] += 1

    # What the steps share.

    async def _compare(self, worker, call, outcome, decision_id, fault):
        model, told = self.model, bool(fault and fault.is_told)
        if fault and fault.hit:
            self.seen["commit", "lands" if fault.lands else "is lost", "briefly" if fault.brief else "for good"] += 1
        assert (effect_of(outcome) == "unavailable") == told, outcome
        if fault and fault.loses_all:
            return
        # Another workspace knows nothing of the request, and takes it for a new call.
        request = model.requests.get(decision_id)
        request = request if request and request.call.workspace == call.workspace else None
        effect, cause = model.resume(request, call, worker.terms) if request else model.propose(call, worker.terms)
        self.seen[effect, cause] += 1
        assert told or effect_of(outcome) == effect, f"It should be: {effect} ({cause}). It is: {outcome!r}"
        made = fault.hit if told else outcome.decision_id
        assert (made == decision_id) == bool(request)
        if not request:
            self.calls[made], self.versions[made] = call, str(worker.terms.version)
        if effect == "waits" and not request:
            model.requests[made] = Request(call, model.now, worker.terms.approvals)
        elif effect == "runs":
            assert made not in self.statuses, "A decision let a second call in."
            self.statuses[made] = "skipped" if told else "started"
            if told:
                model.take_back(call)
            else:
                worker.permits.append((outcome, call))

    async def _finish(self, permit, call, how, fault):
        total, ran, shown = self.random.choice([80, 200, 200]), [], None
        self.last_total = total

        async def tool():
            ran.append(self._statuses_in_the_ledger()[permit.decision_id])
            if how != "succeeds":
                raise RuntimeError(CANARY) if how == "fails" else asyncio.CancelledError
            return {"id": call.order, "total": total, "note": CANARY}

        arguments = arguments_of(replace(call, amount=call.amount + (how == "is changed")))
        errors = {"fails": RuntimeError, "is cancelled": asyncio.CancelledError, "is changed": Denied}
        with suppress(errors.get(how, ()), *[NotRecorded] * bool(fault)):
            if how != "is dropped":
                shown = await permit.run(arguments, tool, lambda result: result)
        permit.close()

        ends = {"succeeds": "executed", "fails": "failed", "is cancelled": "unknown"}
        assert ran == ["started"] * (how in ends), "A tool runs once, and only after its decision is in the ledger."
        self.statuses[permit.decision_id] = ends.get(how) or ("skipped" if how == "is dropped" else "denied")
        if how in ends:
            self.model.ran(permit.decision_id, call, total if how == "succeeds" else None)
        else:
            self.model.never_ran(call)
        if (how, call.tool) == ("succeeds", "get_order"):
            self.looked_up.append(call)
        return shown

    def _some_call(self, worker):
        """Mostly about an order that was looked up a moment ago, since only those get far."""
        choose = self.random.choice
        tool, amount = (
            choose(["get_order", "coupon", "coupon", "ship", *["refund"] * 6]),
            choose([30, 70, 70, 120, 150]),
        )
        conversation = f"ticket-{len(self.story) // 40 + choose([0, 1])}"
        known = [call for call in self.looked_up if call.workspace == worker.workspace][-3:]
        if known and tool != "get_order" and self.random.random() < 0.85:
            slip = choose([*({"subject": each} for each in SUBJECTS), {"conversation": conversation}, *[{}] * 8])
            return replace(choose(known), tool=tool, amount=amount, **slip)
        tool = choose([tool, "get_order"])
        return Call(worker.workspace, choose(SUBJECTS), "support", conversation, tool, choose([1, 2]), amount)

    def _some_request(self, preferably):
        requests = self.model.requests
        fitting = self._requests_that_are(preferably)
        among = fitting if fitting and self.random.random() < 0.75 else list(requests)[-5:]
        chosen = self.random.choices(among) if among else []
        self.watched.update(chosen)
        return next(iter(chosen), None)

    def _requests_that_are(self, state):
        return [name for name, request in self.model.requests.items() if request.state == state]

    def _some_fault(self, worker):
        if self.random.random() < 0.15:
            worker.fault = Fault(lands=self.random.random() < 0.5, brief=self.random.random() < 0.5)
        return worker.fault

    def _usually_of(self, workspace, other):
        own = self.random.choice([worker for worker in self.workers if worker.workspace == workspace])
        return other if other and self.random.random() < 0.35 else own

    def _pass_time(self, seconds):
        self.model.pass_time(seconds)
        self.clock.move_to(BEGINNING + timedelta(seconds=self.model.now))

    def _command(self, *arguments):
        self.story.append(f"spanseal {' '.join(map(str, arguments))}")
        return self.world.cli_json(*arguments)

    def _tell(self, worker, *words):
        self.story.append(" ".join(str(word) for word in (f"{self.model.now} s: {worker.name}", *words) if word))

    # The promises.

    def _statuses_in_the_ledger(self):
        with self.reader.transaction("read"):
            return dict(self.reader.run("SELECT decision_id, status FROM decisions WHERE kind = 'tool'"))

    async def _check_the_ledger(self):
        """It says that a call ran only if it did, and shows each request as the model has it."""
        listed = self._statuses_in_the_ledger()
        assert listed.keys() == self.versions.keys()
        assert {name: listed[name] for name in self.statuses} == self.statuses
        assert {listed[name] for name in listed.keys() - self.statuses.keys()} <= {"pending", "denied", "rejected"}
        open_now = {*self._requests_that_are("waiting"), *self._requests_that_are("approved")}
        desks = {worker.workspace: worker for worker in self.workers}
        asked = (desks[self.model.requests[name].call.workspace].approval(name) for name in open_now | self.watched)
        for shown in await asyncio.gather(*asked):
            request = self.model.requests[shown.decision_id]
            state = shown.status if shown.status in ("waiting", "approved", "used") else "dead"
            assert (state, set(shown.approved_by)) == (request.state, request.approvers), f"It differs: {shown}"
        self.watched = open_now

    def _check_the_record(self):
        """It verifies, each verdict names the policy that was in force, and no value is anywhere in the clear."""
        self.world.assert_verifies()
        with self.world.location.read() as records:
            for decision_id, version in self.versions.items():
                assert records.events(records.entry(decision_id))[1].body.payload["version"] == version
            rows = [records.database.run(f"SELECT * FROM {table}") for table in records.database.tables()]
        assert CANARY not in str(rows)
        assert CANARY.encode() not in self.world.stored_bytes()


def _wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "The policy was never reloaded."
        time.sleep(0.005)
