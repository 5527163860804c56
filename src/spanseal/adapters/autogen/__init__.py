"""The gate for AutoGen: `GatedWorkbench` for AgentChat, `GateHandler` for the Core runtime. See docs/autogen.md."""

from importlib.util import find_spec

from spanseal.extras import needs_extra

if not (find_spec("autogen_core") and find_spec("jsonschema")):
    raise ImportError(needs_extra("Gating AutoGen", "autogen"))

from spanseal.adapters.autogen.handler import GateHandler
from spanseal.adapters.autogen.workbench import GatedWorkbench
from spanseal.client.waiting import Answer, Question

__all__ = ["Answer", "GateHandler", "GatedWorkbench", "Question"]
