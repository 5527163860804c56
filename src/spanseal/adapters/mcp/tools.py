"""A server's tool definitions, which pins, defaults and approvals go by."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from spanseal.adapters.mcp.messages import Message, Refused, lookalike
from spanseal.client.client import Client
from spanseal.client.proposal import Tool
from spanseal.evidence.canonical import Json
from spanseal.evidence.schemas import referred

FRESH_SECONDS = 60  # Not every server says when its tools change.
MAX_PAGES = 1000
_TYPES = {str: {"string"}, bool: {"boolean"}, list: {"array"}, dict: {"object"}}


class Tools:
    def __init__(self, client: Client, server: str) -> None:
        self._client, self._server = client, server
        self._current: dict[str, tuple[Tool, float]] = {}  # Each with when it was listed.
        self._shown: dict[str, Tool] = {}  # As the client last got them.
        self._doubled: set[str] = set()

    def shown(self, listing: Message) -> None:
        self._shown |= self._learn(listing)
        self._client.notice(self._shown.values())

    def changed(self) -> None:
        self._current.clear()

    async def find(self, call: Message, ask: Callable[[Message], Awaitable[Message]]) -> tuple[Tool, str | None]:
        """The tool that is called, and why it may not be. It asks the server, as the client would, unless it knows."""
        name = call.get("params", "name")
        if name not in self._current or time.monotonic() - self._current[name][1] > FRESH_SECONDS:
            await self._list(call, ask)
        if name not in self._current:
            meant = lookalike([name], self._current)
            return Tool(name, server=self._server), meant and f"The tool's name is spelt {meant}."
        tool = self._current[name][0]
        if name in self._doubled:
            return tool, "The server lists two tools of that name."
        if self._client.gate.outline.has_pins and self._shown.get(name, tool) != tool:
            return tool, "The tool has changed since it was listed. List the tools again."
        return tool, misread(call.get("params", "arguments") or {}, tool.schema, tool.schema)

    async def _list(self, call: Message, ask: Callable[[Message], Awaitable[Message]]) -> None:
        meta = {
            k: v for k, v in (call.get("params", "_meta") or {}).items() if k.startswith("io.modelcontextprotocol/")
        }
        request, listed = Message.of(id=0, method="tools/list", params={"_meta": meta} if meta else {}), set[str]()
        for _ in range(MAX_PAGES):
            if "error" in (page := await ask(request)).body:
                raise Refused(page)
            names = self._learn(page).keys()
            self._doubled |= listed & names
            listed |= names
            if not (cursor := page.get("result", "nextCursor")):
                break
            request = request.put(cursor, "params", "cursor")
        self._current = {name: each for name, each in self._current.items() if name in listed}

    def _learn(self, listing: Message) -> dict[str, Tool]:
        listed = found if isinstance(found := listing.get("result", "tools"), list) else []
        tools = [self._tool(each) for each in listed if isinstance(each, dict) and isinstance(each.get("name"), str)]
        self._doubled |= {name for name, count in Counter(tool.name for tool in tools).items() if count > 1}
        self._current |= {tool.name: (tool, time.monotonic()) for tool in tools}
        return {tool.name: tool for tool in tools}

    def _tool(self, listed: Json) -> Tool:
        schema = listed["inputSchema"] if isinstance(listed.get("inputSchema"), dict) else {}
        extras = {key: listed[key] for key in ("annotations", "outputSchema") if listed.get(key)}
        extras["title"] = listed.get("title")
        return Tool(listed["name"], str(listed.get("description") or ""), schema, self._server, extras=extras)


def misread(value: Any, schema: object, root: Json, name: str = "arguments", levels: int = 64) -> str | None:
    """Why a server could read a value differently from the rules. Many take "true" for true, and some `To` for `to`."""
    choices = _choices(schema, root)
    if value is None or not choices or not levels:
        return None
    kinds = _TYPES.get(type(value), {"number", "integer"})
    if not (choices := [each for each in choices if _allows(each.get("type"), kinds)]):
        return f"`{name}` does not have the type that the tool declares."
    if isinstance(value, list):
        inner = [(name, item, [each.get("items") for each in choices]) for item in value]
    elif isinstance(value, dict):
        declared: list[Json] = [
            each["properties"] if isinstance(each.get("properties"), dict) else {} for each in choices
        ]
        if meant := lookalike(value, {key for each in declared for key in each}):
            return f"A key differs from `{meant}` only in its spelling."
        inner = [(key, item, of) for key, item in value.items() if (of := [d[key] for d in declared if key in d])]
    else:
        return None
    return next(filter(None, (misread(item, {"anyOf": of}, root, key, levels - 1) for key, item, of in inner)), None)


def _choices(schema: object, root: Json, levels: int = 4) -> list[Json]:
    found = referred(schema, root)
    members = found.get("anyOf") or found.get("oneOf")
    if not isinstance(members, list) or "properties" in found or not levels:
        return [found]
    return [choice for member in members for choice in _choices(member, root, levels - 1)]


def _allows(declared: object, kinds: set[str]) -> bool:
    if not isinstance(declared, list | str):
        return True
    return any(kind in kinds for kind in map(str, [declared] if isinstance(declared, str) else declared))
