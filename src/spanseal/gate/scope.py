"""Who is acting, in which run and under which decision, for the code that is running now."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from spanseal.errors import BadInput
from spanseal.evidence.canonical import Json, plain
from spanseal.evidence.commitments import Salts
from spanseal.evidence.names import checked_name
from spanseal.policy.conditions import is_readable

MAX_CLAIMS_BYTES = 100_000


class Host(Struct, frozen=True):
    """A decision that the host created."""

    decision_id: str
    salts: Salts


class Scope(Struct, frozen=True):
    """`run` is a `Run` and `permit` a `Permit`. Both are built on this module, so it cannot name them."""

    subject: str | None = None
    host: Host | None = None
    run: Any = None
    # The innermost thing under way, to which the next span of its kind belongs.
    step: object = None
    permit: Any = None
    claims: Json | None = None

    def __repr__(self) -> str:
        return f"Scope({self.subject!r})"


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


class ActingFor:
    """Names the subject, and what its identity provider says of it, for the code inside a `with`."""

    def __init__(self, scopes: Scopes, subject: str, claims: Mapping[str, Any] | None = None) -> None:
        self._scopes = scopes
        self.subject = checked_name("The subject", subject)
        self.claims = None if claims is None else checked_claims(claims)
        self._entered: dict[int, Using] = {}  # By scope, since tasks may share this object.

    def __enter__(self) -> None:
        using = self._scopes.changed(subject=self.subject, claims=self.claims)
        self._entered[id(using.scope)] = using
        using.__enter__()

    def __exit__(self, *_: object) -> None:
        if using := self._entered.pop(id(self._scopes.get()), None):
            using.__exit__()


def checked_claims(claims: Mapping[str, Any]) -> Json:
    """A copy, which the caller cannot change while a call is judged."""
    if not isinstance(claims, Mapping):
        raise BadInput("claims must be a mapping, such as the claims of a token that you have checked.")
    copy: Json = plain(claims)
    if not is_readable(copy) or len(msgspec.msgpack.encode(copy)) > MAX_CLAIMS_BYTES:
        raise BadInput(
            f"claims must be JSON values of at most {MAX_CLAIMS_BYTES:,} bytes in all, with no NUL or NaN, and no "
            "number that 64 bits cannot hold."
        )
    return copy
