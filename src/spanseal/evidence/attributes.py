"""The span names and attributes that tie a trace to its evidence."""

DECISION_ID = "loopgrid.decision_id"
WORKSPACE_ID = "loopgrid.workspace_id"
EVIDENCE_URL = "loopgrid.evidence_url"
VERDICT = "loopgrid.verdict"
WOULD_HAVE = "spanseal.would_have"
RULE_ID = "spanseal.rule_id"
REFUSED = "spanseal.refused"
STATUS = "spanseal.status"
INCIDENT = "spanseal.incident"
UNGOVERNED = "spanseal.ungoverned"
LOG_SIZE = "spanseal.log.size"
LOG_ROOT = "spanseal.log.root"

# From the OpenTelemetry GenAI and MCP conventions.
OPERATION = "gen_ai.operation.name"
AGENT_NAME = "gen_ai.agent.name"
TOOL_NAME = "gen_ai.tool.name"
TOOL_CALL_ID = "gen_ai.tool.call.id"
REQUEST_MODEL = "gen_ai.request.model"
RESPONSE_MODEL = "gen_ai.response.model"
INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
ERROR_TYPE = "error.type"

# Operations. A span's name is its operation, a space and the agent, model or tool.
INVOKE_AGENT = "invoke_agent"
CHAT = "chat"
EXECUTE_TOOL = "execute_tool"
AUTHORIZE_TOOL = "authorize_tool"
MCP_CALL = "tools/call"
MODEL_OPERATIONS = (CHAT, "text_completion", "generate_content")
