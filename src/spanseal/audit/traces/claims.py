"""Compares what a span's attributes claim with what the ledger signed."""

import re
from collections.abc import Collection, Sequence

from spanseal.audit.traces.spans import Span
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.errors import Invalid
from spanseal.evidence import attributes
from spanseal.evidence import events as ev
from spanseal.evidence.events import Event
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.payloads import BLOCKED

MIN_ROOT_DIGITS = 32  # A root that was cut shorter than this witnesses nothing.
_COMPARED = (
    *(attributes.DECISION_ID, attributes.WORKSPACE_ID, attributes.TOOL_NAME, attributes.VERDICT),
    *(attributes.WOULD_HAVE, attributes.RULE_ID, attributes.REFUSED, attributes.LOG_ROOT),
)


class Claims:
    """A false claim raises `Invalid`. One that could be checked only in part is added to `warnings`."""

    def __init__(self, audit: LedgerAudit, warnings: list[str]) -> None:
        self._audit = audit
        self._warnings = warnings
        self.witnessed = 0
        self.largest_head = 0  # Of those that spans claim, rightly or not.

    def check_head(self, span: Span) -> int | None:
        """The size of the log head that the span carries, if it has one."""
        size, root = span.attributes.get(attributes.LOG_SIZE), span.attributes.get(attributes.LOG_ROOT)
        if size is None or root is None:
            if span.operation == attributes.AUTHORIZE_TOOL and attributes.DECISION_ID in span.attributes:
                self._warnings.append(f"The {span} has lost its log head.")
            return None
        if not (number := re.fullmatch(r"([0-9]{1,18})(\.0)?", size)):  # Some backends keep only doubles.
            raise Invalid(f"The {span} has a log size that is not a whole number.")
        self.largest_head = max(self.largest_head, int(number[1]))
        try:
            signed = self._audit.root_at(int(number[1])).hex()
        except Invalid as error:
            raise Invalid(f"The {span} saw a log that the ledger does not extend. {error}") from None
        if not self.agrees(span, root, [signed]):
            raise Invalid(
                f"The {span} saw other events than the log's first {size}: the ledger or span was rewritten, "
                "or the span's service keeps another ledger."
            )
        if len(root) >= MIN_ROOT_DIGITS:
            self.witnessed = max(self.witnessed, int(number[1]))
        return int(number[1])

    def compare(self, span: Span, decision: Decision, own: Sequence[Event], *, is_layer: bool = False) -> None:
        """What the span says is compared. What it leaves out may have been dropped by a limit on attributes."""
        incidents = [event.body.payload for event in own if event.body.event_type == ev.INCIDENT]
        would_have = decision.header.would_have or {}
        rulings = (*incidents, decision.ruling or would_have)
        signed: dict[str, list[object]] = {
            attributes.WORKSPACE_ID: [decision.opening.workspace_id],
            attributes.VERDICT: [decision.verdict],
            attributes.WOULD_HAVE: [would_have.get("decision")],
            attributes.RULE_ID: [ruling.get("rule_id") for ruling in rulings],
        }
        if decision.verdict != BLOCKED:  # A blocked call is refused by its verdict, with no incident.
            signed[attributes.REFUSED] = [incident.get("code") for incident in incidents]
        seen = dict(span.attributes)
        # A layer has the name of the span around it, which may be an MCP server's own name for the tool.
        if not is_layer and span.operation in (attributes.EXECUTE_TOOL, attributes.AUTHORIZE_TOOL):
            # A refused attempt can be at another tool than the decision's.
            tools = [incident["tool"] for incident in incidents if "tool" in incident]
            seen[attributes.TOOL_NAME], signed[attributes.TOOL_NAME] = span.tool, tools or [decision.tool]
        # A run's span has the mark for a call that has no span of its own.
        marked = seen.get(attributes.UNGOVERNED, "").lower() == "true" and span.operation != attributes.INVOKE_AGENT
        if marked and not decision.header.ungoverned:
            raise Invalid(f"The {span} is marked as ungoverned, but {named(decision)} passed the gate.")
        for name, values in signed.items():
            texts = [str(value) for value in values if value is not None]
            if name in seen and not self.agrees(span, seen[name], texts):
                has = " or ".join(dict.fromkeys(texts)) or "none"
                raise Invalid(f"The {span} has {name} = {seen[name]}, but {named(decision)} has {has}.")

    def agrees(self, span: Span, seen: str, signed: Collection[str]) -> bool:
        """A limit cuts all values to one length, so only a span's longest can be the start of a longer one."""
        if seen in signed:
            return True
        longest = max(len(span.attributes.get(name, "")) for name in _COMPARED)
        if not seen or len(seen) != longest or not any(text.startswith(seen) for text in signed):
            return False
        self._warnings.append(f"Attributes were cut to {longest} characters, and compared only that far.")
        return True


def named(decision: Decision) -> str:
    return f"{decision.decision_id} ({decision.tool or decision.header.kind})"
