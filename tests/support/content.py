"""Content that must not leave, for the tests of the scrubber and of the Collector."""

import re

from support.backends import program, run_with
from support.world import ROOT

CONTENT_NAMES = """
    gen_ai.input.messages gen_ai.output.messages gen_ai.system_instructions gen_ai.evaluation.explanation
    gen_ai.tool.call.arguments gen_ai.tool.call.result gen_ai.retrieval.query.text gen_ai.retrieval.documents
    gen_ai.memory.query.text gen_ai.memory.records gen_ai.memory.content gen_ai.prompt gen_ai.prompt.0.content
    gen_ai.prompt.variable.name gen_ai.completion exception.message exception.stacktrace error.message
    build.error.message input.value output.value input.images.0.image.url output.documents.0.document.content
    llm.input_messages.0.message.content llm.output_messages.0.message.tool_calls.0.tool_call.function.arguments
    llm.prompts.0.prompt.text llm.choices.0.completion.text llm.function_call llm.prompt_template.template
    llm.prompt_template.variables llm.invocation_parameters embedding.invocation_parameters
    retrieval.documents.0.document.content embedding.embeddings.0.embedding.text reranker.query
    reranker.input_documents.0.document.content reranker.output_documents.0.document.content
    evaluations.0.evaluation.explanation session.annotations.0.annotation.metadata tool_call.function.arguments
    audio.transcript image.url tool.parameters metadata
""".split()  # noqa: SIM905
# Those of OpenLLMetry, Google ADK and Pydantic AI, what a tool's own requests carry, and some that nobody uses yet.
OTHER_NAMES = """
    traceloop.entity.input traceloop.association.properties.user gen_ai.task.output gcp.vertex.agent.llm_request
    gcp.vertex.agent.tool_call_args pydantic_ai.all_messages final_result message url.full db.query.text
    mcp.resource.uri gen_ai.request.query gen_ai.tool.name.raw nextlib.q payload
""".split()  # noqa: SIM905
KEPT_NAMES = """
    gen_ai.memory.store.id gen_ai.prompt.name gen_ai.tool.call.id gen_ai.tool.definitions input.mime_type
    llm.model_name llm.token_count.prompt llm.tools.0.tool.json_schema tool.name exception.type http.route
    mcp.method.name spanseal.rule_id
""".split()  # noqa: SIM905

OPENINFERENCE_SCOPES = (b"openinference.instrumentation.openai", b"openinference.instrumentation.autogen_agentchat")
OPENINFERENCE_CANARIES = {"prompt", "instructions", "argument", "result", "exception", "reply", "embedded", "task"}


def canaries(data):
    """The WORD of each `SECRET-WORD-` in the bytes."""
    return {found.decode() for found in re.findall(rb"SECRET-([a-z]+)-", data)}


def run_openinference(world, **endpoints):
    """Runs agents under the real instrumentors. Their spans go to `raw` as they are, and to `scrubbed` scrubbed."""
    path = ROOT / "tests" / "programs" / "openinference_agents.py"
    result = run_with(program("older-sdk/bin/python"), world, path, *map("=".join, endpoints.items()))
    assert result.returncode == 0, result.stderr


PYDANTIC_AI_CANARIES = {"prompt", "instructions", "argument", "result", "reply", "deferred", "embedded"}


def run_pydantic_ai(world, **endpoints):
    """As `run_openinference`."""
    path = ROOT / "tests" / "programs" / "pydantic_ai_content.py"
    result = run_with(program("other-frameworks/bin/python"), world, path, *map("=".join, endpoints.items()))
    assert result.returncode == 0, result.stderr


OTHER_CANARIES = {"prompt", "instructions", "argument", "result", "reply"}


def run_adk_and_openllmetry(world, **endpoints):
    """As `run_openinference`. It also writes its spans to spans.json."""
    path = ROOT / "tests" / "programs" / "adk_and_openllmetry.py"
    result = run_with(program("other-tracing/bin/python"), world, path, *map("=".join, endpoints.items()))
    assert result.returncode == 0, result.stderr


FRAMEWORK_CANARIES = {"prompt", "instructions", "argument", "denied", "result", "exception", "reply"}


def run_under_framework_providers(world, how, **variables):
    """On an SDK where `configure_otel_providers()` works. It exports to where the variables say."""
    path = ROOT / "tests" / "programs" / "framework_providers.py"
    result = run_with(program("older-sdk/bin/python"), world, path, how, **variables)
    assert result.returncode == 0, result.stderr
    return result
