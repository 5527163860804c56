"""What is known to hold no content. Each library has names of its own for content, so any other name may hold some.

collector-config/collector.yaml repeats these patterns, so they are also RE2.
"""

import re

KEPT_PATTERNS = (
    "(loopgrid|spanseal)[.].*",
    # OpenTelemetry's conventions for agents and MCP.
    "gen_ai[.](system|(operation|provider|prompt|workflow|evaluation)[.]name|(output|token)[.]type|usage[.].*)",
    "gen_ai[.](agent[.](id|name|version|description)|(conversation|data_source|memory[.]store)[.]id)",
    "gen_ai[.]tool[.](name|type|description|definitions|call[.]id)",
    "gen_ai[.]request[.](model|max_tokens|temperature|top_[kp]|seed|stream|(frequency|presence)_penalty)",
    "gen_ai[.](response[.](id|model|finish_reasons|time_to_first_chunk)|evaluation[.]score[.](label|value))",
    "mcp[.](method[.]name|protocol[.]version|session[.]id)|jsonrpc[.](request[.]id|protocol[.]version)",
    # Its general ones. A URL or a query is left out, since a tool builds those from its arguments.
    "(error|exception)[.]type|exception[.]escaped|event[.]name|log[.]record[.]uid|(session|user|enduser)[.]id",
    "(server|client)[.](address|port)|network[.].*|url[.](scheme|template)|thread[.](id|name)",
    "code[.](function([.]name)?|file[.]path|filepath|line[.]number|lineno|namespace)",
    "http[.](route|method|scheme|status_code|request[.](method|resend_count)|response[.]status_code)",
    "rpc[.](system([.]name)?|service|method|(grpc|response)[.]status_code)",
    "db[.](system([.]name)?|name|namespace|(collection|operation)[.]name|query[.]summary|response[.]status_code)",
    "messaging[.](system|operation([.](name|type))?|destination([.]name)?|message[.](id|type))",
    # Agent Framework's workflows.
    "(workflow|executor|edge_group)[.](id|type)|edge_group[.](delivered|delivery_status)|build[.]error[.]type",
    "message[.](type|payload_type|(source|target|destination_executor)_id)",
    # What the backends of OpenInference and OpenLLMetry need to draw a trace.
    "(openinference|traceloop)[.]span[.]kind|traceloop[.](workflow|entity)[.]name|(tool|agent)[.]name",
    "llm[.](model_name|provider|system|token_count[.].*|cost[.].*|tools[.][0-9]+[.]tool[.]json_schema)",
    "(input|output)[.]mime_type|embedding[.]model_name",
)
KEPT = re.compile(f"^({'|'.join(KEPT_PATTERNS)})$")
OWN_EVENTS = "spanseal."  # The body of any other named log event is its payload.
EVENT_NAME = "event.name"  # Where older libraries name a log record's event.
# The frameworks' own Python log lines quote arguments, results and exceptions.
FRAMEWORK_LOGGER = re.compile("^(agent_framework|autogen|google_adk)")
