"""Who is acting, in which run and under which decision, for the code that is running now."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from spanseal.errors import BadInput
from spanseal.evidence.commitments import Salts

if TYPE_CHECKING:
    from spanseal.gate.permit import Permit
    from spanseal.gate.runs import ModelCall, Run
    from spanseal.gate.ungoverned import UngovernedCall

MAX_NAME_CHARACTERS = 1024


class Host(Struct, frozen=True):
    """A decision that the host created."""

    decision_id: str
    salts: Salts


class Scope(Struct, frozen=True):
    subject: str | None = None
    host: Host | None = None
    run: "Run | None" = None
    # The innermost thing under way, to which the next span of its kind belongs.
    step: "Run | ModelCall | Permit | UngovernedCall | None" = None
    permit: "Permit | None" = None


_INNERMOST = ContextVar("spanseal_innermost_scope", default=Scope())  # noqa: B039 - it is frozen


class Scopes:
    """One per bridge, so that two bridges in a process never see each other's runs."""

    def __init__(self) -> None:
        self._variable = ContextVar("spanseal_scope", default=Scope())  # noqa: B039 - it is frozen
        self.get = self._variable.get

    def is_elsewhere(self) -> bool:
        """Whether the running code is under another bridge, and not under this one."""
        return self.get().step is None and _INNERMOST.get().step is not None

    def using(self, scope: Scope) -> "Using":
        return Using(self._variable, scope)

    def changed(self, **changes: object) -> "Using":
        return Using(self._variable, replace(self.get(), **changes))


class Using:
    __slots__ = ("_tokens", "_variable", "scope")

    def __init__(self, variable: ContextVar[Scope], scope: Scope) -> None:
        self._variable = variable
        self.scope = scope

    def __enter__(self) -> None:
        self._tokens = self._variable.set(self.scope), _INNERMOST.set(self.scope)

    def __exit__(self, *_: object) -> None:
        try:
            self._variable.reset(self._tokens[0])
            _INNERMOST.reset(self._tokens[1])
        except ValueError:
            pass  # The garbage collector is closing an abandoned task from another context.


def checked_name(what: str, name: object) -> str:
    """A subject, reviewer or id, which is recorded exactly as given."""
    if not isinstance(name, str) or not name.strip():
        raise BadInput(f"{what} is required, as a string.")
    if len(name) > MAX_NAME_CHARACTERS:
        raise BadInput(f"{what} is longer than the limit of {MAX_NAME_CHARACTERS} characters.")
    if any(character == "\0" or "\ud800" <= character <= "\udfff" for character in name):
        raise BadInput(f"{what} holds a NUL or half a surrogate pair.")
    return str.__str__(name)
