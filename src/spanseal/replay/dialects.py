"""Rewrites the messages of Bedrock's Converse API and of Gemini in the forms that `formats` reads.

Both name a part by its key, where the others give it a `type`. An unknown part is left as it is, to be refused.
"""

import json
import re
from typing import Any

from spanseal.evidence.canonical import Json

# In snake case, as Gemini's Python SDK writes them. The APIs themselves use camel case.
_WITHOUT_CALLS = {
    *("text", "image", "document", "video", "audio", "guard_content", "cache_point", "reasoning_content"),
    *("citations_content", "search_result", "tool_addition", "tool_removal"),
    *("inline_data", "file_data", "thought", "thought_signature", "code_execution_result", "tool_response"),
    *("media_resolution", "media_processing", "audio_transcription"),
}


def in_common_form(message: Json) -> Json:
    if "parts" in message and not message.keys() & {"content", "contents"}:
        role = message.get("role") or "user"
        parts = message["parts"] if isinstance(message["parts"], list | None) else [message["parts"]]
        message = message | {"role": "assistant" if role == "model" else role, "content": parts}
        del message["parts"]
    if "role" in message and isinstance(message.get("content"), list):
        return message | {"content": [*map(_part, message["content"])]}
    return message


def _part(part: Any) -> Any:
    if not isinstance(part, dict) or "type" in part:
        return part
    given = _given(part)
    match [(key, value) for key, value in given.items() if key not in _WITHOUT_CALLS and not key.endswith("_metadata")]:
        case [] if "text" in given and not given.get("thought"):
            return {"text": given["text"]}
        case [] if given:
            return {"type": "data"}
        case [("tool_use", dict(call))]:
            return _renamed(call, toolUseId="id") | {"type": call.get("type") or "tool_use"}
        case [("tool_result", {"content": list(blocks)} as result)]:
            values = [_as_text(each["json"]) if isinstance(each, dict) and "json" in each else each for each in blocks]
            return {"type": "tool_result", "tool_use_id": result.get("toolUseId"), "content": values}
        case [("function_call", dict(call))]:
            return _renamed(_given(call), args="arguments") | {"type": "function_call"}
        case [("function_response", dict(result))]:
            value = result.get("response")
            if isinstance(value, dict) and [*value] in (["output"], ["result"]):  # How a tool's own value is wrapped.
                (value,) = value.values()
            return {"type": "function_result", "call_id": result.get("id"), "result": _as_text(value)}
        case [("executable_code", dict())]:
            return {"type": "server_tool_use", "name": "code_execution"}
        case [("tool_call", dict(call))] if isinstance(kind := _given(call).get("tool_type"), str):
            return {"type": "server_tool_use", "name": kind.lower()}
    return part


def _given(holder: Json) -> Json:
    """In snake case, and without the empty fields that an SDK writes. As it is, if it has one key in both cases."""
    filled = {key: value for key, value in holder.items() if value is not None}
    given = {re.sub("(?<=[a-z])(?=[A-Z])", "_", key).lower(): value for key, value in filled.items()}
    return given if len(given) == len(filled) else filled


def _renamed(holder: Json, **names: str) -> Json:
    return {key if names.get(key) in holder else names.get(key, key): value for key, value in holder.items()}


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
