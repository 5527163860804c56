"""The span names and attributes that tie a trace to its evidence."""

from collections.abc import Mapping

DECISION_ID = "loopgrid.decision_id"
WORKSPACE_ID = "loopgrid.workspace_id"
EVIDENCE_URL = "loopgrid.evidence_url"
VERDICT = "loopgrid.verdict"
WOULD_HAVE = "spanseal.would_have"
RULE_ID = "spanseal.rule_id"
REFUSED = "spanseal.refused"
STILL_WAITING = "spanseal.still_waiting"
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
MCP_METHOD = "mcp.method.name"
ERROR_TYPE = "error.type"

# Operations. A span's name is its operation, a space and the agent, model or tool.
INVOKE_AGENT = "invoke_agent"
CHAT = "chat"
EXECUTE_TOOL = "execute_tool"
AUTHORIZE_TOOL = "authorize_tool"
MCP_CALL = "tools/call"
TOOL_OPERATIONS = (EXECUTE_TOOL, MCP_CALL)
MODEL_OPERATIONS = (CHAT, "text_completion", "generate_content")


def operation_of(name: str, found: Mapping[str, object]) -> str:
    """What a span stands for. Some libraries set attributes only after a span's start, so its name has to tell too."""
    word = name.partition(" ")[0]
    # Google ADK sums up parallel calls in one more span, after each has had its own.
    if name == "execute_tool (merged)" and found.get(TOOL_NAME, "(merged tools)") == "(merged tools)":
        return "merged"
    # An MCP call may also claim to be `execute_tool`, and the MCP SDK's client names its span "MCP send tools/call".
    if word == MCP_CALL or (word != EXECUTE_TOOL and found.get(MCP_METHOD) == MCP_CALL):
        return MCP_CALL
    return str(found.get(OPERATION) or word)


def tool_of(name: str, found: Mapping[str, object]) -> str:
    before = f"{MCP_CALL} " if operation_of(name, found) == MCP_CALL else " "
    return str(found.get(TOOL_NAME) or name.partition(before)[2] or "unknown")
