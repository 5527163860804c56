"""The `authorize_tool` span, which shows every verdict in the trace and witnesses the log's head."""

from functools import lru_cache

from opentelemetry import trace
from opentelemetry.trace import Link, Span, StatusCode

from spanseal.evidence import attributes
from spanseal.evidence.checkpoints import Head
from spanseal.evidence.lifecycle import Decision
from spanseal.evidence.refusals import Refusal
from spanseal.gate.recorder import Recorder
from spanseal.gate.runs import Run


@lru_cache(maxsize=1)
def _tracer(provider: trace.TracerProvider) -> trace.Tracer:
    return provider.get_tracer("spanseal")


def start_run(name: str, agent: str | None) -> Span:
    """For a run that no framework traces."""
    about = {attributes.OPERATION: attributes.INVOKE_AGENT} | ({attributes.AGENT_NAME: agent} if agent else {})
    return _tracer(trace.get_tracer_provider()).start_span(name, attributes=about)


def start(tool: str, call_id: str | None, run: Run | None) -> Span:
    proposer = run.last_reply.span if run and run.last_reply else None
    return _tracer(trace.get_tracer_provider()).start_span(
        f"{attributes.AUTHORIZE_TOOL} {tool}",
        attributes={attributes.TOOL_NAME: tool} | ({attributes.TOOL_CALL_ID: call_id} if call_id else {}),
        links=[Link(proposer.get_span_context())] if proposer else None,
    )


def describe(span: Span, recorder: Recorder, decision: Decision, refusal: Refusal | None, synced: Head) -> None:
    if not span.is_recording():
        return
    would_have = decision.header.would_have or {}
    rule_id = (refusal and refusal.rule_id) or (decision.ruling or would_have).get("rule_id")
    described = {
        attributes.VERDICT: decision.verdict,
        attributes.WOULD_HAVE: would_have.get("decision"),
        attributes.RULE_ID: str(rule_id) if rule_id else None,
        attributes.REFUSED: refusal.code if refusal else None,
        attributes.UNGOVERNED: True if decision.header.ungoverned else None,
        attributes.LOG_SIZE: synced.size,
        attributes.LOG_ROOT: synced.root.hex(),
    }
    recorder.stamp(span, decision.decision_id, {key: value for key, value in described.items() if value is not None})


def fail(span: Span, error: type[BaseException]) -> None:
    """The type only: exception text stays off spans."""
    span.set_attribute(attributes.ERROR_TYPE, error.__name__)
    span.set_status(StatusCode.ERROR)
