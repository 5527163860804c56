"""The `authorize_tool` span, which shows every verdict in the trace and witnesses the log's head."""

from functools import lru_cache

from opentelemetry import trace
from opentelemetry.trace import Link, Span, StatusCode

from spanseal.client.runs import Run
from spanseal.evidence import attributes
from spanseal.evidence.canonical import Json
from spanseal.protocol.messages import Verdict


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


def described(verdict: Verdict) -> Json:
    about = {
        attributes.VERDICT: verdict.verdict,
        attributes.WOULD_HAVE: verdict.would_have,
        attributes.RULE_ID: verdict.rule_id,
        attributes.REFUSED: verdict.refusal.code if verdict.refusal else None,
        attributes.STILL_WAITING: (verdict.effect == "ask" and verdict.resumed_from is not None) or None,
        attributes.UNGOVERNED: verdict.ungoverned or None,
        attributes.LOG_SIZE: verdict.log_size,
        attributes.LOG_ROOT: verdict.log_root,
    }
    return {key: value for key, value in about.items() if value is not None}


def fail(span: Span, error: type[BaseException]) -> None:
    """The type only: exception text stays off spans."""
    span.set_attribute(attributes.ERROR_TYPE, error.__name__)
    span.set_status(StatusCode.ERROR)
