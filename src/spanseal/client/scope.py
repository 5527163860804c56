"""Who is acting, in which run and under which decision, for the code that is running now."""

import os
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from spanseal.errors import BadInput
from spanseal.evidence.canonical import Json, is_readable, plain
from spanseal.evidence.names import checked_name
from spanseal.protocol.messages import OidcToken

MAX_CLAIMS_BYTES = 100_000


class Scope(Struct, frozen=True):
    """`run` is a `Run` and `permit` a `Permit`. Both are built on this module, so it cannot name them."""

    subject: str | None = None
    host: str | None = None  # The id of a decision that the host created.
    run: Any = None
    # The innermost thing under way, to which the next span of its kind belongs.
    step: object = None
    permit: Any = None
    claims: Json | OidcToken | None = None  # A token stands for the claims that the gate finds in it.

    def __repr__(self) -> str:
        return f"Scope({self.subject!r})"


# The blocks that the running code is in, under any bridge, outermost first.
_OPEN: ContextVar[tuple["Using", ...]] = ContextVar("spanseal_open_blocks", default=())


def _leave_all_blocks() -> None:
    """A pool forks its workers inside whichever block first uses it, and they then serve everybody."""
    for block in _OPEN.get():
        block._variable.set(Scope())
    _OPEN.set(())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_all_blocks)


class Scopes:
    """One per bridge, so that two bridges in a process never see each other's runs."""

    def __init__(self) -> None:
        self._variable = ContextVar("spanseal_scope", default=Scope())  # noqa: B039 - it is frozen
        self.get = self._variable.get

    def is_elsewhere(self) -> bool:
        """Whether the running code is under another bridge, and not under this one."""
        return self.get().step is None and any(each.scope.step is not None for each in _OPEN.get()[-1:])

    def using(self, scope: Scope) -> "Using":
        return Using(self._variable, scope)

    def changed(self, **changes: object) -> "Using":
        return Using(self._variable, replace(self.get(), **changes))


class Using:
    """Blocks can end out of order: a generator that yields inside one leaves it open in its reader's context."""

    __slots__ = ("_outside", "_token", "_variable", "owner", "scope")

    def __init__(self, variable: ContextVar[Scope], scope: Scope) -> None:
        self._variable = variable
        self.scope = scope
        self.owner: ActingFor | None = None

    def __enter__(self) -> None:
        self._token = self._variable.set(self.scope)
        self._outside = _OPEN.get()
        _OPEN.set((*self._outside, self))

    def __exit__(self, *_: object) -> None:
        if self not in (blocks := _OPEN.get()):
            return
        try:
            self._variable.reset(self._token)
        except ValueError:
            return  # The garbage collector is closing an abandoned task from another context.
        if blocks[:-1] == self._outside:  # Nothing has ended out of order.
            _OPEN.set(self._outside)
            return
        n = blocks.index(self)
        # What was opened under a subject or a run ends with it. Around a call's end, the blocks are its reader's.
        is_a_call = self.owner is None and self.scope.step is self.scope.permit is not None
        left = (*blocks[:n], *(each for each in blocks[n + 1 :] if is_a_call or each._variable is not self._variable))
        _OPEN.set(left)
        self._variable.set(next((each.scope for each in reversed(left) if each._variable is self._variable), Scope()))


class ActingFor:
    """Names the subject, and what its identity provider says of it, for the code inside a `with`."""

    def __init__(self, scopes: Scopes, subject: str, claims: Mapping[str, Any] | OidcToken | None = None) -> None:
        self._scopes = scopes
        self.subject = checked_name("The subject", subject)
        self.claims = claims if isinstance(claims, OidcToken | None) else checked_claims(claims)

    def __enter__(self) -> None:
        using = self._scopes.changed(subject=self.subject, claims=self.claims)
        using.owner = self  # Tasks may share this object, so it keeps no state.
        using.__enter__()

    def __exit__(self, *_: object) -> None:
        if using := next((each for each in reversed(_OPEN.get()) if each.owner is self), None):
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
