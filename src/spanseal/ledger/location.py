"""Where a ledger and its keys are."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from spanseal.errors import BadInput, LedgerUnavailable
from spanseal.extras import needs_extra
from spanseal.ledger.database import LOCK_TIMEOUT_SECONDS, Database
from spanseal.ledger.records import Records
from spanseal.ledger.schema import version_of
from spanseal.ledger.sqlite import Sqlite

StrPath = str | os.PathLike[str]
# A mistyped URL must not become a file's name, which messages show.
_NOT_A_PATH = re.compile(r"password=|^(postgres(ql)?:/|:memory:|[\w.-]{2,}:.*@)")


@dataclass(frozen=True)
class Location:
    ledger: str = field(repr=False)  # A URL can hold a password.
    keys: Path | None

    @classmethod
    def of(cls, ledger: StrPath | None = None, keys: StrPath | None = None) -> Self:
        """Fills in the defaults. A PostgreSQL ledger has no default keys folder."""
        address = os.fspath(ledger or os.environ.get("SPANSEAL_LEDGER") or "spanseal.db")
        folder = keys or os.environ.get("SPANSEAL_KEYS")
        if "://" not in address:
            if _NOT_A_PATH.search(address):
                raise BadInput("The ledger must be a file's path or a postgresql:// URL, given as a string.")
            address = str(_expanded(address))
            folder = folder or f"{address}.keys"
        elif not address.startswith(("postgresql://", "postgres://")):
            raise BadInput("The only kind of URL that a ledger can have is postgresql://.")
        return cls(address, _expanded(folder) if folder else None)

    @property
    def path(self) -> Path | None:
        """The file of an embedded ledger."""
        return None if "://" in self.ledger else Path(self.ledger)

    def database(self, *, writable: bool, lock_timeout: float = LOCK_TIMEOUT_SECONDS) -> Database[Any]:
        if self.path:
            return Sqlite(self.path, writable, lock_timeout)
        try:
            from spanseal.ledger.postgres import Postgres
        except ImportError:
            raise LedgerUnavailable(needs_extra("A PostgreSQL ledger", "postgres")) from None
        return Postgres(self.ledger, writable, lock_timeout)

    @contextmanager
    def read(self) -> Iterator[Records]:
        """The ledger as it is at one moment. It takes no key and changes nothing."""
        if self.path and not self.path.is_file():
            raise LedgerUnavailable(f"There is no ledger at {self.path}. Name one with --ledger.")
        with closing(self.database(writable=False)) as database, database.transaction("read"):
            if not (version := version_of(database)):
                raise LedgerUnavailable(f"{database.name} holds no ledger yet.")
            yield Records(database, version)


def _expanded(path: StrPath) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise BadInput(f"{path}: the home folder that `~` stands for is not known.") from None
