"""Calls that ran without the gate. They are recorded for what they are, with no verdict."""

from typing import Literal

from opentelemetry.trace import Span

from spanseal.evidence.attributes import UNGOVERNED
from spanseal.evidence.canonical import Unencodable, encode, label
from spanseal.evidence.events import EXECUTED, RESULT, Actor, Draft
from spanseal.evidence.payloads import Trace
from spanseal.gate import history
from spanseal.gate.recorder import Recorder, trace_of_span
from spanseal.gate.runs import Run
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
    ) -> None:
        self.tool = self.span_tool = label(tool)
        self.span: Span | None = None  # As on a `Permit`.
        self._recorder = recorder
        self._trace = trace
        if run:
            run.open_locally()
            run.tree.history.add(self.tool)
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
        agent = run.agent if run else label(recorder.settings.agent_id or "agent")
        opening = recorder.opening(header, agent, trace, recorder.new_salts(), tool=self.tool, arguments=encoded)
        self.decision_id = opening.decision_id

        def write(tx: Transaction) -> None:
            opening.write(tx)
            history.remember(tx, run.conversations if run else (), self.tool)

        recorder.writer.post(write)

    def ended(self, status: Literal["executed", "failed", "unknown"], error_type: str | None = None) -> None:
        trace = trace_of_span(self.span) if self.span else self._trace
        if status == "executed":
            draft = Draft(EXECUTED, Actor("tool", self.tool), trace.payload(tool=self.tool))
        else:
            draft = result_draft(trace, self.tool, status, error_type and label(error_type))
        self._recorder.writer.post(lambda tx: tx.append(self.decision_id, draft))


def result_draft(trace: Trace, tool: str, status: str, error_type: str | None = None) -> Draft:
    return Draft(RESULT, Actor("tool", tool), trace.payload(tool=tool, status=status, error_type=error_type))
