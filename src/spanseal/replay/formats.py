"""Turns a message of OpenAI, Anthropic or Agent Framework, or a line of a Codex rollout, into steps.

Whatever the model made must be of a type that is listed here, since an unknown one could be a tool call.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from spanseal.errors import BadInput
from spanseal.evidence.canonical import Json, plain
from spanseal.replay.dialects import in_common_form
from spanseal.replay.documents import TOO_DEEP


class Prompt(NamedTuple):
    role: str
    text: str


class Reply(NamedTuple):
    """Starts a reply of the model. The calls that follow belong to it."""

    text: str


class Made(NamedTuple):
    call_id: str | None
    tool: str
    arguments: str
    hosted: bool = False  # The provider ran it.
    echo: bool = False  # An approval's copy of a call, which the recording may hold already.


class Result(NamedTuple):
    call_id: str | None
    text: str
    place: str


Step = Prompt | Reply | Made | Result

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_MESSAGE_KEYS = ("content", "contents", "tool_calls", "function_call", "refusal", "audio")
_TEXTS = {"text", "input_text", "output_text", "refusal"}
_WITHOUT_CALLS = {
    *("thinking", "redacted_thinking", "reasoning", "text_reasoning", "compaction", "usage", "error"),
    *("image", "image_url", "data", "uri", "hosted_file", "hosted_vector_store", "container_upload"),
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "oauth_consent_request"),
    *("tool_search_output", "shell_command_output", "program_output", "clock_call_output", "agent_message"),
    *("additional_tools", "configuration_update", "reasoning_deadline", "current_time_reminder"),
    *("compaction_trigger", "compaction_summary", "context_compaction", "ghost_snapshot"),
}
# A rollout's other lines. They hold settings, and copies of its items for Codex's own display.
_ROLLOUT_NOTES = ("session_meta", "turn_context", "world_state", "event_msg", "compacted")
# By type, the key of its arguments.
_CALLS = {"function_call": "arguments", "tool_use": "input"}
_NAMED_FOR_TYPE = {
    "shell_call": "action",
    "local_shell_call": "action",
    "computer_call": "action",
    "apply_patch_call": "operation",
}
_HOSTED = {
    *("server_tool_use", "mcp_tool_use", "mcp_call", "web_search_call", "file_search_call", "tool_search_call"),
    *("code_interpreter_call", "image_generation_call", "code_interpreter_tool_call", "image_generation_tool_call"),
    *("mcp_server_tool_call", "search_tool_call", "shell_tool_call", "computer_tool_call", "program", "clock_call"),
}
_VIDEO_CALLS = ("video_metadata_call", "video_read_call")  # Either side runs them, and their fields are arguments.
# By type, the keys of its call's id and of its value
_RESULTS = {
    "tool_result": ("tool_use_id", "content"),
    "function_result": ("call_id", "result"),
    "local_shell_call_output": ("id", "output"),
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), ("call_id", "output")),
    **dict.fromkeys(("shell_call_output", "apply_patch_call_output", "computer_call_output"), ("call_id", "output")),
    **{f"{kind}_output": ("call_id", "output") for kind in _VIDEO_CALLS},
}
_BESIDE_ARGUMENTS = ("type", "id", "call_id", "name", "status", "hosted", "informational_only", "additional_properties")
_CALL_KEY = re.compile(r"(tool|function)[_-]?(calls?|uses?|invocations?)$", re.IGNORECASE)
_CALL_TYPE = re.compile(r"(call|tool[_-]?use)$", re.IGNORECASE)


def steps(item: object, place: str) -> Iterator[Step]:
    """`item` is a message, or an item of the Responses API. `place` names it in errors, which quote no value."""
    if not isinstance(item, dict):
        refuse(place, "is not an object")
    if "payload" in item and "type" in item and "role" not in item:
        if item["type"] == "response_item":
            yield from steps(item["payload"], f"{place}.payload")
        elif item["type"] not in _ROLLOUT_NOTES:
            refuse_unread_calls(item, place)
        return
    item = in_common_form(item)
    if "role" not in item or _type(item) == "additional_tools":
        if "type" not in item:
            refuse(place, f"has neither `role` nor `type`, but {keys_of(item)}")
        yield from _part(item, place)
        return
    role = item["role"]
    if role not in _ROLES:
        refuse(f"{place}.role", f"is none of {', '.join(_ROLES)}")
    if not any(key in item for key in _MESSAGE_KEYS) and item.keys() - {"role", "name", "tool_call_id"}:
        refuse(place, f"has neither `content` nor `contents`, but {keys_of(item)}")
    refuse_unread_calls(item, place, read=_MESSAGE_KEYS if role == "assistant" else ("content", "contents"))
    parts = [each for key in ("content", "contents") for each in _members(item.get(key), f"{place}.{key}")]
    if role == "assistant":
        yield from _reply(item, parts, place)
    elif role in ("tool", "function") and not any(_type(part) in _RESULTS for part, _ in parts):
        yield Result(_id(item, "tool_call_id", place), _text([part for part, _ in parts]), place)
    else:
        said = []
        for part, at in parts:
            if _type(part) in _RESULTS or _type(part).startswith("function_approval_"):
                yield from _part(part, at)
            else:
                refuse_unread_calls(part, at)
                said.append(part)
        if said and role not in ("tool", "function"):
            yield Prompt("user" if role == "user" else "system", _text(said))


def _reply(message: Json, parts: list[tuple[Any, str]], place: str) -> Iterator[Step]:
    is_text = [isinstance(part, str) or _type(part) in _TEXTS or _is_bare_text(part) for part, _ in parts]
    yield Reply(_text([part for (part, _), text in zip(parts, is_text, strict=True) if text]))
    for (part, at), text in zip(parts, is_text, strict=True):
        if not text:
            yield from _part(part, at)
    listed = [_listed(call, at) for call, at in _members(message.get("tool_calls"), f"{place}.tool_calls")]
    yield from listed
    if message.get("function_call") is not None:  # The older form, which some servers send as a copy.
        single = _listed({"function": message["function_call"]}, f"{place}.function_call")
        if single not in (made._replace(call_id=None) for made in listed):
            yield single


def _listed(call: Any, place: str) -> Made:
    if isinstance(call, dict) and isinstance(custom := call.get("custom"), dict):
        return _custom(custom, f"{place}.custom", _id(call, "id", place))
    if not (isinstance(call, dict) and isinstance(function := call.get("function"), dict)):
        refuse(place, f"has neither `function` nor `custom`, but {keys_of(call)}")
    return _made(function, f"{place}.function", _id(call, "id", place), function.get("arguments"))


def _custom(holder: Json, place: str, call_id: str | None) -> Made:
    """A custom tool takes free text, which a policy reads as `args.input`."""
    if not isinstance(holder.get("input"), str):
        refuse(place, "has no `input`")
    return _made(holder, place, call_id, {"input": holder["input"]})


def _part(part: Any, place: str) -> Iterator[Step]:
    kind = _type(part)
    if kind in _CALLS:
        made = _made(part, place, _call_id(part, place), part.get(_CALLS[kind]))
        yield made._replace(hosted=bool(part.get("hosted") or part.get("informational_only")))
    elif kind == "custom_tool_call":
        yield _custom(part, place, _call_id(part, place))
    elif kind in _NAMED_FOR_TYPE:
        named = part | {"name": kind.removesuffix("_call")}
        yield _made(named, place, _call_id(part, place), part.get(_NAMED_FOR_TYPE[kind]))
    elif kind in _VIDEO_CALLS:
        given = {key: value for key, value in part.items() if key not in (*_BESIDE_ARGUMENTS, "execution")}
        made = _made({"name": kind.removesuffix("_call")}, place, _call_id(part, place), given)
        yield made._replace(hosted=part.get("execution") == "server")
    elif kind in _HOSTED:
        name = part.get("tool_name") or part.get("name") or kind.removesuffix("_call").removesuffix("_tool")
        yield _made({"name": name}, place, _call_id(part, place), {})._replace(hosted=True)
    elif kind in _RESULTS:
        id_key, value_key = _RESULTS[kind]
        yield Result(_id(part, "call_id", place) or _id(part, id_key, place), _text(part.get(value_key)), place)
    elif kind in ("function_approval_request", "function_approval_response"):
        for step in _part(part.get("function_call"), f"{place}.function_call"):
            yield step._replace(echo=True) if isinstance(step, Made) else step
    elif not (kind in _WITHOUT_CALLS or kind.endswith("_tool_result")):
        refuse(place, f"has the unknown type {_quoted(kind)}" if kind else f"has no `type`, but {keys_of(part)}")


def _made(holder: object, place: str, call_id: str | None, arguments: object) -> Made:
    if not isinstance(holder, dict) or not isinstance(name := holder.get("name"), str) or not name:
        refuse(place, "has no `name`")
    if arguments is None and (unread := [key for key in holder if holder[key] and key not in _BESIDE_ARGUMENTS]):
        refuse(place, f"has no arguments where they are read, but has {_quoted(unread[0])}")
    if not isinstance(arguments, str | dict | None):
        refuse(place, "has arguments that are neither an object nor text")
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    try:
        with suppress(json.JSONDecodeError):  # A model can make such a call, and the agent answers it.
            plain(json.loads(text))
    except (RecursionError, ValueError):
        raise BadInput(TOO_DEEP) from None
    return Made(call_id, name, text)


def refuse_unread_calls(value: object, place: str, read: Collection[str] = ()) -> None:
    """Recordings carry notes of every kind beside their messages. Those are let be, unless one looks like a call."""
    if isinstance(value, list):
        for n, member in enumerate(value):
            refuse_unread_calls(member, f"{place}[{n}]")
    elif isinstance(value, dict):
        if _CALL_TYPE.search(_type(value)):
            refuse(place, f"is a {_quoted(_type(value))} outside a reply of the model")
        for key, member in value.items():
            if key not in read and _has_structure(member):
                at = f"{place}.{_quoted(key).strip('`')}".lstrip(".")
                if _CALL_KEY.search(key):
                    refuse(at, "looks like a tool call, in a place where none is read")
                refuse_unread_calls(member, at)


def _has_structure(value: object) -> bool:
    """An export from a database can hold its JSON as text."""
    if isinstance(value, str):
        return re.match(r'[\s\[]*\{\s*"', value) is not None
    return isinstance(value, dict | list) and bool(value)


def refuse(place: str, cause: str) -> NoReturn:
    raise BadInput(
        f"{place or 'this'} {cause}. Convert it to the format of OpenAI's Chat Completions or Responses, "
        "Anthropic's Messages, Bedrock's Converse, Gemini or Agent Framework, or remove it."
    )


def keys_of(value: object) -> str:
    return f"the keys {', '.join(map(_quoted, [*value][:8]))}" if isinstance(value, dict) and value else "no keys"


def _quoted(name: str) -> str:
    """A key or a type, unless it looks like data."""
    return f"`{name}`" if re.fullmatch(r"[A-Za-z_-]{1,48}", name) else "`...`"


def _members(value: object, place: str) -> list[tuple[Any, str]]:
    if isinstance(value, list):
        return [(member, f"{place}[{n}]") for n, member in enumerate(value)]
    return [] if value is None else [(value, place)]


def _type(part: object) -> str:
    return kind if isinstance(part, dict) and isinstance(kind := part.get("type"), str) else ""


def _is_bare_text(part: object) -> bool:
    return isinstance(part, dict) and part.keys() == {"text"}


def _call_id(part: Json, place: str) -> str | None:
    return _id(part, "call_id", place) or _id(part, "id", place)


def _id(holder: Json, key: str, place: str) -> str | None:
    if not isinstance(value := holder.get(key), str | None):
        refuse(f"{place}.{key}", "is not text")
    return value or None


def _text(content: object) -> str:
    parts = content if isinstance(content, list) else [] if content is None else [content]
    texts = (part.get("text", part) if isinstance(part, dict) else part for part in parts)
    return "".join(text if isinstance(text, str) else json.dumps(text) for text in texts)
