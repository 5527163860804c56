"""Calls that ran without the gate. They are recorded for what they are, with no verdict."""

from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from opentelemetry.trace import Span

from spanseal.client.runs import Run
from spanseal.context import trace_of_span
from spanseal.evidence.attributes import UNGOVERNED
from spanseal.evidence.canonical import Unencodable, Value, encode, label
from spanseal.evidence.events import new_id
from spanseal.evidence.payloads import Trace
from spanseal.protocol.messages import NOWHERE, RanUngoverned, UngovernedEnded

if TYPE_CHECKING:
    from spanseal.client.client import Client


class UngovernedCall:
    def __init__(
        self,
        client: "Client",
        seen_by: Literal["span", "provider", "host", "middleware"],
        tool: str,
        trace: Trace,
        run: Run | None,
        arguments: object = None,
        *,
        at_once: bool = True,
    ) -> None:
        """Unless it is recorded `at_once`, only `write` records it."""
        self.tool = self.span_tool = label(tool)
        self.span: Span | None = None  # As on a `Permit`.
        self.trace = trace
        self.decision_id = new_id("dec")
        self._gate = client.gate
        self._run = run
        if run:
            run.open_locally()
            if seen_by != "span" and run.span and run.span.is_recording():  # So that a sampler keeps the trace.
                run.span.set_attribute(UNGOVERNED, True)
        value = None
        with suppress(Unencodable):
            value = None if arguments is None else Value(arguments, encode(arguments))
        self._record = RanUngoverned(
            decision_id=self.decision_id,
            seen_by=seen_by,
            tool=self.tool,
            arguments=value,
            subject=run.subject if run else client.scopes.get().subject,
            agent=run.agent if run else client.settings.agent_id,
            run=run.place if run else NOWHERE,
            trace=trace,
        )
        if at_once:
            self.write()

    def suspect(self, suspected: bool) -> None:
        """While it is not yet written, it can already make other calls' rulings stricter."""
        if self._run and suspected:
            self._run.tree.suspected[self] = self.tool
        elif self._run:
            self._run.tree.suspected.pop(self, None)

    def write(self) -> None:
        if self._run:
            self._run.tree.started.add(self.tool)
            self.suspect(False)
        self._gate.tell(self._record)

    def ended(self, status: Literal["executed", "failed", "unknown"], error_type: str | None = None) -> None:
        trace = trace_of_span(self.span) if self.span else self.trace
        self._gate.tell(
            UngovernedEnded(
                decision_id=self.decision_id, tool=self.tool, status=status, error_type=error_type, trace=trace
            )
        )
