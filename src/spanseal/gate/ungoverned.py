"""Calls that ran without the gate. They are recorded for what they are, with no verdict."""

from typing import Literal

from opentelemetry.trace import Span

from spanseal.context import trace_of_span
from spanseal.evidence.attributes import UNGOVERNED
from spanseal.evidence.canonical import Unencodable, encode, label
from spanseal.evidence.events import EXECUTED, Actor, Draft
from spanseal.evidence.names import UNKNOWN_AGENT
from spanseal.evidence.payloads import Trace
from spanseal.gate.recorder import Recorder, result_draft
from spanseal.gate.runs import Run
from spanseal.ledger.state import history
from spanseal.ledger.transaction import Transaction


class UngovernedCall:
    def __init__(
        self,
        recorder: Recorder,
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
        self._recorder = recorder
        self.trace = trace
        self._run = run
        if run:
            run.open_locally()
            if seen_by != "span" and run.span and run.span.is_recording():  # So that a sampler keeps the trace.
                run.span.set_attribute(UNGOVERNED, True)
        try:
            encoded = None if arguments is None else encode(arguments)
        except Unencodable:
            encoded = None
        header = recorder.header(
            "tool",
            subject=run.subject if run else recorder.scopes.get().subject,
            parent_decision_id=run.decision_id if run else None,
            ungoverned=seen_by,
        )
        self._opening = recorder.opening(
            header,
            run.agent if run else recorder.settings.agent_id or UNKNOWN_AGENT,
            trace,
            recorder.new_salts(),
            action={"tool": self.tool},
            committed={"arguments": encoded},
        )
        self.decision_id = self._opening.decision_id
        if at_once:
            self.write()

    def suspect(self, suspected: bool) -> None:
        """While it is not yet written, it can already make other calls' rulings stricter."""
        if self._run and suspected:
            self._run.tree.under_way[self] = self.tool
        elif self._run:
            self._run.tree.under_way.pop(self, None)

    def write(self) -> None:
        def job(tx: Transaction) -> None:
            self._opening.write(tx)
            history.started(tx, self._run.conversations if self._run else (), self.tool)

        if self._run:
            self._run.tree.started.add(self.tool)
            self.suspect(False)
        self._recorder.writer.post(job)

    def ended(self, status: Literal["executed", "failed", "unknown"], error_type: str | None = None) -> None:
        trace = trace_of_span(self.span) if self.span else self.trace
        if status == "executed":
            draft = Draft(EXECUTED, Actor("tool", self.tool), trace.payload(tool=self.tool))
        else:
            draft = result_draft(trace, self.tool, status, error_type and label(error_type))
        self._recorder.writer.post(lambda tx: tx.append(self.decision_id, draft))
