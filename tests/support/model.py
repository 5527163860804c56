"""What the gate should do, said as simply as possible. It shares no code with spanseal, and knows one policy."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

# In seconds, as is `Model.now`.
APPROVAL_LASTS, FACT_LASTS, WINDOW = 1800, 3600, 7200
REVIEWERS = ("dana", "erin", "alice")


@dataclass(frozen=True)
class Terms:
    """What differs from one version of the policy to the next."""

    version: int = 1
    asks_above: int = 50
    approvals: int = 1
    cap: int = 300
    refunds: bool = True

    @property
    def text(self):
        return f"""\
id: shop
version: {self.version}
default: deny
facts: [{{id: orders, tools: [get_order], key: result.id, value: result.total, expires: {FACT_LASTS}s}}]
vouch: [{{tools: [get_order], values: result.id, expires: {FACT_LASTS}s}}]
results:
  - {{id: notes, tools: [read], mask: [zork.id]}}
  - {{id: dear, tools: [read], when: "type(result) == map && result.total > 100", mark: dear}}
rules:
  - {{id: open, tools: [get_order, coupon, refund, read], effect: allow}}
  - {{id: known, tools: [mail], when: "vouched(args.order) && !('dear' in marks)", effect: allow}}
  - {{id: one-coupon, tools: [coupon], when: "'coupon' in history", effect: deny}}
  - {{id: look-first, tools: [ship], when: "'get_order' in history", effect: allow}}
  - {{id: paid, tools: [refund], when: "args.amount > facts.orders[args.order]", effect: deny}}
  - {{id: closed, tools: [refund], when: "args.amount > {10**6 if self.refunds else 0}", effect: deny}}
  - {{id: large, tools: [refund], when: args.amount > {self.asks_above}, effect: ask, approvals: {self.approvals},
     reviewers: [{", ".join(REVIEWERS)}], expires: {APPROVAL_LASTS}s}}
limits: [{{id: cap, tools: [refund], per: subject, window: {WINDOW}s, sum: args.amount, max: {self.cap}}}]
"""


@dataclass(frozen=True)
class Call:
    workspace: str
    subject: str
    agent: str
    conversation: str
    tool: str
    order: int
    amount: int


@dataclass(eq=False)
class Request:
    """A call that asked."""

    call: Call
    at: int
    needs: int
    state: str = "waiting"  # Then approved, and at last used or dead.
    approvers: set = field(default_factory=set)


@dataclass(frozen=True)
class Halt:
    tool: str | None
    subject: str | None
    workspace: str | None
    until: float


class Model:
    """A ruling is "runs", "waits" or "refused", with its cause."""

    def __init__(self):
        self.now = 0
        self.halts = {}
        self.requests = {}
        self._started = defaultdict(set)
        self._under_way = defaultdict(Counter)
        self._totals = {}
        self._spent = defaultdict(list)
        self._erased = set()

    def pass_time(self, seconds):
        self.now += seconds
        self.halts = {name: halt for name, halt in self.halts.items() if halt.until > self.now}
        for request in self.requests.values():
            if request.at + APPROVAL_LASTS <= self.now:
                self._end(request)

    def propose(self, call, terms):
        ruling = ("refused", "halt") if self._is_halted(call) else self._rule(call, terms, self.now)
        if ruling[0] == "runs":
            self._admit(call)
        return ruling

    def resume(self, request, call, terms):
        if call.amount != request.call.amount:
            self._end(request)
            return "refused", "other arguments"
        if call != request.call:
            return "refused", "other party"
        if request.state == "waiting" and request.approvers:
            return "waits", "more approvals"
        if request.state != "approved":
            return "refused", request.state
        if self._is_halted(call):
            return "refused", "halt"
        effect, cause = self._rule(call, terms, request.at)
        if effect == "refused" or (effect == "waits" and len(request.approvers) < terms.approvals):
            self._end(request)
            return "refused", f"now {cause}"
        request.state = "used"
        self._admit(call)
        return "runs", "approved"

    def review(self, request, workspace, reviewer, answer):
        """Whether it counts. A `reviewer` of None is the host."""
        call, listed = request.call, reviewer in REVIEWERS
        if workspace != call.workspace:
            return False
        if answer == "approve":
            if request.state != "waiting" or not listed or reviewer in (call.subject, *request.approvers):
                return False
            request.approvers.add(reviewer)
            request.state = "approved" if len(request.approvers) == request.needs else "waiting"
            return True
        in_time = request.state == "waiting" or (request.state, answer) == ("approved", "revoke")
        if counts := in_time and (listed or reviewer in (None, call.subject)):
            self._end(request)
        return counts

    def ran(self, decision_id, call, total):
        """`total` is what a look-up that succeeded has returned."""
        self.never_ran(call)
        self._started[call.workspace, call.conversation].add(call.tool)
        if total is not None and call.tool == "get_order":
            self._totals[call.workspace, call.subject, call.conversation, call.order] = total, self.now, decision_id
            self.erase([])  # One that was erased while it ran teaches nothing, and still outdates the older value.

    def erase(self, decision_ids):
        """History and limits stay as they are."""
        self._erased.update(decision_ids)
        self._totals = {key: fact for key, fact in self._totals.items() if fact[-1] not in self._erased}
        for decision_id in self._erased & self.requests.keys():
            self._end(self.requests[decision_id])

    def restored(self):
        """No approval and no fact of a backup counts."""
        self._totals = {}
        for request in self.requests.values():
            self._end(request)

    def never_ran(self, call):
        self._under_way[call.workspace, call.conversation][call.tool] -= 1

    def take_back(self, call):
        """For the call that was admitted last, if its caller never heard so."""
        self.never_ran(call)
        if call.tool == "refund":
            self._spent[call.workspace, call.subject].pop()

    def _rule(self, call, terms, facts_as_of):
        place = call.workspace, call.conversation
        if call.tool == "coupon" and ("coupon" in self._started[place] or self._under_way[place]["coupon"]):
            return "refused", "history"
        if call.tool == "ship" and "get_order" not in self._started[place]:
            return "refused", "no history"
        if call.tool != "refund":
            return "runs", call.tool
        total, at, _ = self._totals.get((call.workspace, call.subject, call.conversation, call.order), (0, 0, None))
        if call.amount > total or at + FACT_LASTS <= facts_as_of:
            return "refused", "facts"
        if not terms.refunds:
            return "refused", "closed"
        spent = sum(amount for at, amount in self._spent[call.workspace, call.subject] if at + WINDOW > self.now)
        if spent + call.amount > terms.cap:
            return "refused", "limit"
        return ("waits", "large") if call.amount > terms.asks_above else ("runs", "refund")

    def _admit(self, call):
        self._under_way[call.workspace, call.conversation][call.tool] += 1
        if call.tool == "refund":
            self._spent[call.workspace, call.subject].append((self.now, call.amount))

    def _is_halted(self, call):
        return any(
            halt.tool in (None, call.tool)
            and halt.subject in (None, call.subject)
            and halt.workspace in (None, call.workspace)
            for halt in self.halts.values()
        )

    def _end(self, request):
        if request.state != "used":
            request.state = "dead"
