"""The simulation, with wrong clocks, restored backups and lost ledgers among its steps. The model keeps true time."""

from copy import deepcopy
from dataclasses import replace
from datetime import timedelta

import pytest

from spanseal import LedgerUnavailable

from support import backups
from support.model import Call, Model
from support.simulation import BEGINNING, STEPS, SUBJECTS, Simulation, effect_of

SLOW, FAST = (-360, -3000, -172_800), (7300, 90_000, 63_000_000)


class Mishaps(Simulation):
    steps = STEPS | {"misread": 12, "back_up": 2, "restore": 2}

    def __init__(self, world, seed):
        super().__init__(world, seed)
        self.backup = None
        self.ever_ran = set()  # It outlasts a restore, as the money that was paid does.
        self.error = 0  # Of the clock, in seconds.
        self.was_fast = False

    async def _misread(self, worker):
        """A few calls under a wrong clock, after one by which the ledger could know the true time."""
        choose = self.random.choice
        look_up = Call(worker.workspace, choose(SUBJECTS), "support", f"aside-{len(self.story)}", "get_order", 1, 20)
        await self._try(worker, replace(look_up, tool="coupon"))
        self.error = choose([*SLOW, *FAST])
        self.clock.move_to(BEGINNING + timedelta(seconds=self.model.now + self.error))
        self._tell(worker, f"has a clock that is {self.error} s off")
        self.seen["slow" if self.error < 0 else "fast"] += 1
        await self._try(worker, look_up)
        await self._try(worker, replace(look_up, tool="refund"))
        self.looked_up = [call for call in self.looked_up if call != look_up]
        if self.error < 0 and self.looked_up:
            call = replace(choose(self.looked_up), tool="refund", amount=20)
            await self._try(self._usually_of(call.workspace, None), call)
        if self.error < 0 and (decision_id := self._some_request("approved")):
            call = self.model.requests[decision_id].call
            await self._try(self._usually_of(call.workspace, None), call, decision_id)
        self.was_fast, self.error = self.was_fast or self.error > 0, 0

    async def _try(self, worker, call, decision_id=None):
        self._tell(worker, "tries", decision_id, call)
        await self._compare(worker, call, outcome := await worker.authorize(call, decision_id), decision_id, None)
        if effect_of(outcome) == "runs":
            await self._finish(*worker.permits.pop(), "succeeds", None)
        worker.settle()

    async def _compare(self, worker, call, outcome, decision_id, fault):
        """A wrong clock may make a ruling stricter. A fast one decides the calls that are made under it."""
        effect, made = effect_of(outcome), getattr(outcome, "decision_id", None)
        if effect == "runs":
            assert made not in self.ever_ran, "A decision let a second call in."
            self.ever_ran.add(made)
        # What was spent while the ledger believed a fast clock can stay in its window for longer.
        is_stricter = effect == "refused" and (self.error or (self.was_fast and outcome.rule_id == "cap"))
        if not (is_stricter or self.error > 0):
            return await super()._compare(worker, call, outcome, decision_id, fault)
        if made != decision_id:
            self.calls[made], self.versions[made] = call, str(worker.terms.version)
        elif (await worker.approval(made)).status not in ("waiting", "approved"):
            self.model._end(self.model.requests[made])
        if effect == "runs":
            self.model._admit(call)
            worker.permits.append((outcome, call))
        return None

    def _some_fault(self, worker):
        return None  # A caller that is told of a failure does not learn whether the ruling was stricter.

    async def _back_up(self, worker):
        self.story.append("The ledger is backed up")
        known = deepcopy((self.model, self.calls, self.statuses, self.versions))
        self.backup = backups.back_up(self.world), known, self._size()

    async def _restore(self, worker):
        is_lost = not self.backup or self.random.random() < 0.3
        put_back, known, size = (
            (lambda: backups.lose(self.world), (Model(), {}, {}, {}), -1) if is_lost else self.backup
        )
        self.story.append("The ledger is lost" if is_lost else "The backup is restored")
        self.seen["lost" if is_lost else "restored"] += 1
        for each in self.workers:
            each.crash()
            each.write(each.terms)
        has_gone_back = size < self._size()
        self.reader.close()
        put_back()
        if has_gone_back:
            with pytest.raises(LedgerUnavailable, match="spanseal restored"):
                worker.start()
        self._command("restored")

        now, self.backup, self.watched = self.model.now, None, set()
        self.model, self.calls, self.statuses, self.versions = known
        self.model.pass_time(now - self.model.now)
        self.model.restored()
        self.reader = self.world.location.database(writable=False)
        for each in self.workers:
            each.start()

    def _size(self):
        with self.world.location.read() as records:
            return records.seal().size
