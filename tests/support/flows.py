"""The simulation, with a tool whose result is masked and may leave a mark, and one that needs a vouched value."""

from dataclasses import replace

from support.model import FACT_LASTS, Model
from support.simulation import CANARY, Simulation

STEPS = {"call": 30, "end": 6, "wait": 2, "reload": 1, "restart": 1, "erase": 2}


class FlowModel(Model):
    def __init__(self):
        super().__init__()
        self.marked = set()
        self._vouched = {}

    def ran(self, decision_id, call, total):
        super().ran(decision_id, call, total)
        if total is not None and call.tool == "get_order" and decision_id not in self._erased:
            self._vouched[call.workspace, call.subject, call.conversation, call.order] = self.now, decision_id

    def _rule(self, call, terms, facts_as_of):
        if call.tool != "mail":
            return super()._rule(call, terms, facts_as_of)
        place = call.workspace, call.conversation
        if place in self.marked or self._under_way[place]["read"]:
            return "refused", "marked" if place in self.marked else "assumed"
        at, teacher = self._vouched.get((call.workspace, call.subject, call.conversation, call.order), (0, None))
        is_vouched = teacher and teacher not in self._erased and self.now < at + FACT_LASTS
        return ("runs", "vouched") if is_vouched else ("refused", "not vouched")


class Flows(Simulation):
    steps = STEPS

    def __init__(self, world, seed):
        super().__init__(world, seed)
        self.model = FlowModel()

    def _some_call(self, worker):
        call = super()._some_call(worker)
        return call if call.tool == "get_order" else replace(call, tool=self.random.choice(["read", *["mail"] * 3]))

    async def _finish(self, permit, call, how, fault):
        result = await super()._finish(permit, call, how, fault)
        if call.tool == "read":
            assert CANARY not in str(result), "The model got what should be masked."
            if how == "is cancelled" or (how == "succeeds" and self.last_total > 100):
                self.model.marked.add((call.workspace, call.conversation))
