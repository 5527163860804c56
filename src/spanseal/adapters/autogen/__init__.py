"""The gate for AutoGen: `GatedWorkbench` for AgentChat, `GateHandler` for the Core runtime. See docs/autogen.md."""

from importlib.util import find_spec

if not (find_spec("autogen_core") and find_spec("jsonschema")):
    raise ImportError("The AutoGen adapters need an extra: pip install 'spanseal[autogen]'")

from spanseal.adapters.autogen.handler import GateHandler
from spanseal.adapters.autogen.workbench import GatedWorkbench
from spanseal.client.waiting import Answer, Question

__all__ = ["Answer", "GateHandler", "GatedWorkbench", "Question"]
