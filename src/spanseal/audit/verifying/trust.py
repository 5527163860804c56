"""Whose signatures count. That is never taken from the evidence."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from spanseal.errors import Invalid
from spanseal.evidence.canonical import Json
from spanseal.evidence.signing import PublicKey


class Untrusted(Invalid):
    """The signer is not one of those that were named. More often than not, the wrong keys were given."""

    def __init__(self, key_id: str) -> None:
        super().__init__(
            f"The signer {key_id} is not trusted. If it should be, name it with --key or --key-id, "
            "or point --keys at the folder that holds it."
        )
        self.key_id = key_id


class Trust:
    """With no keys at all, signatures are still checked, but `checked` is false: anyone could have made them."""

    def __init__(
        self,
        keys: Iterable[PublicKey] = (),
        key_ids: Iterable[str] = (),
        *,
        reread: Callable[[], Iterable[PublicKey]] = tuple,
    ) -> None:
        """`reread` gives the keys that are trusted by now, since a rotation can add one while a command runs."""
        self._reread = reread
        self._pems = {key.pem for key in keys}
        self._key_ids = set(key_ids)

    @property
    def checked(self) -> bool:
        return bool(self._pems or self._key_ids)

    def require(self, key: PublicKey) -> PublicKey:
        if self.checked and key.pem not in self._pems and key.key_id not in self._key_ids:
            self._pems |= {newer.pem for newer in self._reread()}
            if key.pem not in self._pems:
                raise Untrusted(key.key_id)
        return key


@dataclass(frozen=True)
class Verified:
    """What held. `summary` is a sentence for a person, and `details` the same for a script."""

    summary: str
    signers: tuple[str, ...]
    details: Json = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # More lines for a person.
