"""What both adapters do with a call: describe it to the gate, wait for a permit, and run it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from autogen_core import CancellationToken
from autogen_core import tools as autogen

from spanseal.adapters import results
from spanseal.adapters.arguments import Unreadable, coerced, conforming
from spanseal.bridge import Bridge, parts_of
from spanseal.client.permit import Permit
from spanseal.client.proposal import Proposal, Tool
from spanseal.client.runs import Run
from spanseal.client.scope import checked_claims
from spanseal.client.waiting import AskCallback, Waiter
from spanseal.errors import BadInput, PolicyError
from spanseal.evidence.canonical import Json, Unencodable, label
from spanseal.evidence.names import checked_name

T = TypeVar("T")
ClaimsOption = Mapping[str, Any] | Callable[..., Mapping[str, Any] | None] | None


@dataclass(frozen=True, slots=True)
class Target:
    """The tool that a call will reach. `local` is its object, if that is within reach."""

    schema: autogen.ToolSchema
    local: autogen.Tool | None = None
    server: str | None = None

    @property
    def tool(self) -> Tool:
        # `mcp_server_tools` wraps a server's tools as local ones. Its package need not be installed.
        adapts_mcp = any(kind.__name__ == "McpToolAdapter" for kind in type(self.local).__mro__)
        server = self.server or (type(self.local).__name__ if adapts_mcp else None)
        schema = self.schema
        return Tool(schema["name"], schema.get("description", ""), dict(schema.get("parameters", {})), server)

    def proposal(self, read: Callable[[], Json]) -> Proposal:
        tool = self.tool
        try:
            if self.local:
                arguments = coerced(self.local.args_type(), tool.schema, read())
                return Proposal(tool, arguments, parse_result=results.behind)
            return Proposal(tool, conforming(tool.schema, read()))
        except Unencodable as error:
            return Proposal(tool, Unreadable(str(error)))
        except Exception as error:  # From the tool's own validators, so its text could quote the arguments.
            return Proposal(tool, Unreadable(f"Checking the arguments failed with {type(error).__name__}."))


def _note_results(tool: autogen.Tool) -> None:
    """A workbench or a `ToolAgent` hands back only text, which it has the tool make."""
    if getattr(tool.return_value_as_string, "func", None) is not _noted_as_string:
        tool.return_value_as_string = partial(_noted_as_string, tool.return_value_as_string)  # type: ignore[method-assign]


def _noted_as_string(as_string: Callable[[Any], str], value: Any) -> str:
    results.note(value)
    return as_string(value)


class Calls:
    def __init__(self, bridge: Bridge, ask: AskCallback | None, ask_timeout: float | None) -> None:
        self.client, self._processor = parts_of(bridge)
        self._waiter = Waiter(self.client, ask, ask_timeout)
        self._refuse_meters()

    def _refuse_meters(self) -> None:
        """Also at each call, since a reload can bring one."""
        for limit_id, measure in self.client.gate.outline.meters:
            raise PolicyError(
                f"The limit {limit_id} counts {measure}, but the AutoGen adapters see only tool calls, so it "
                "would never be reached. Give them a policy without it."
            )

    def enclosing_run(self) -> Run | None:
        return self._processor.current_run()

    async def run(
        self,
        run: Run,
        find: Callable[[], Awaitable[Target]],
        read: Callable[[], Json],
        invoke: Callable[[], Awaitable[T]],
        value_of: Callable[[T, Permit], object],
        token: CancellationToken | None,
    ) -> T:
        """Raises the gate's errors. `read` gives the arguments that `invoke` will pass on."""
        target: Target
        self._refuse_meters()

        async def propose() -> Proposal:
            nonlocal target
            target = await find()
            return target.proposal(read)

        with self.client.scopes.using(run.scope):
            permit = await self._authorize(propose, token)
            try:
                if token and token.is_cancelled():
                    raise asyncio.CancelledError
                if target.local:
                    permit.span_tool = label(target.local.name)
                    _note_results(target.local)
                results.note(None)
                # Validated anew, as the tool is about to: a validator need not give the same values twice.
                arguments = target.proposal(read).arguments
                return await permit.run(arguments, invoke, lambda result: results.ending(value_of(result, permit)))
            finally:
                permit.close()

    async def _authorize(self, propose: Callable[[], Awaitable[Proposal]], token: CancellationToken | None) -> Permit:
        async def authorize() -> Permit:
            return await self._waiter.authorize(await propose(), propose)

        authorizing = asyncio.ensure_future(authorize())
        if token:
            token.link_future(authorizing)
        try:
            return await authorizing
        except asyncio.CancelledError:
            if authorizing.done() and not authorizing.cancelled() and not authorizing.exception():
                authorizing.result().close()  # It was granted as the caller gave up.
            raise


def checked_option(what: str, option: T) -> T:
    """A `subject`, `agent` or `conversation` option: a name, a function that gives one, or None."""
    if option is not None and not callable(option):
        checked_name(what, option)
    return option


def claims_from(option: ClaimsOption, *about: Any) -> Json | None:
    try:
        claims = option(*about) if callable(option) else option
        return None if claims is None else checked_claims(claims)
    except BadInput as error:
        raise PolicyError(str(error)) from None
    except Exception as error:
        raise PolicyError(f"The claims function failed with {type(error).__name__}.") from None


def name_from(what: str, option: str | Callable[..., str | None] | None, *about: Any) -> str | None:
    if not callable(option):
        return option
    try:
        name = option(*about)
    except Exception as error:
        raise PolicyError(f"The {what} function failed with {type(error).__name__}.") from None
    try:
        return None if name is None else checked_name(f"What the {what} function returns", name)
    except BadInput as error:
        raise PolicyError(str(error)) from None
