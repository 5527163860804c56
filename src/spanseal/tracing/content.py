"""Where libraries put raw content. collector-config/collector.yaml repeats these patterns, so they are also RE2."""

import re

ATTRIBUTE_PATTERNS = (
    # OpenTelemetry's conventions.
    "gen_ai[.](input[.]messages|output[.]messages|system_instructions|evaluation[.]explanation)",
    "gen_ai[.]tool[.]call[.](arguments|result)",
    "gen_ai[.]retrieval[.](query[.]text|documents)",
    "gen_ai[.]memory[.](query|content|records)([.].*)?",
    "gen_ai[.](prompt[.]variable[.].*|(prompt|completion)([.][0-9].*)?)",
    "exception[.](message|stacktrace)|(build[.])?error[.]message",
    # OpenInference's, which spell out a list as one attribute for each field of each item.
    "(input|output)[.](value|documents|images)([.][0-9].*)?",
    "llm[.](input_messages|output_messages|prompts|choices|function_call|prompt_template[.](template|variables))([.].*)?",
    "(retrieval[.]documents|embedding[.]embeddings|reranker[.](query|input_documents|output_documents))([.].*)?",
    "((session|trace)[.])?(annotations|evaluations)[.][0-9]+[.].*[.](explanation|metadata)",
    "tool_call[.]function[.]arguments|(audio|image|video)[.](url|transcript)",
    # Their instrumentors also put arguments, instructions and copies of other attributes into these.
    "tool[.]parameters|(llm|embedding)[.]invocation_parameters|metadata",
)
ATTRIBUTE = re.compile(f"^({'|'.join(ATTRIBUTE_PATTERNS)})$")
# Span events and log records that are content through and through.
EVENT = re.compile("^gen_ai[.](.*[.]message|choice|content[.].*)$")
EVENT_NAME = "event.name"  # Where older libraries name a log record's event.
# Some libraries use everyday names, which count only on the spans of a scope whose name begins so.
BY_SCOPE = {
    "autogen": re.compile("^message$"),
    "pydantic-ai": re.compile(
        "^(pydantic_ai[.](all_messages|tool[.]deferral[.]metadata|decision[.](state|questions|answers))"
        "|final_result|model_request_parameters|tool_arguments|tool_response|prompt|inputs|embeddings)$"
    ),
}
# The frameworks' own Python log lines quote arguments, results and exceptions.
FRAMEWORK_LOGGER = re.compile("^(agent_framework|autogen)")
