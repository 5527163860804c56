"""The shared ledger: the schema `spanseal` of a PostgreSQL database."""

import re
import secrets
import socket
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import islice
from operator import itemgetter
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from spanseal.errors import LedgerUnavailable
from spanseal.ledger.database import (
    LOCK_TIMEOUT_SECONDS,
    Changes,
    Database,
    Interrupted,
    Mode,
    NotPermitted,
    Query,
    Row,
)
from spanseal.ledger.postgres_pipeline import Prepared, exchange

REPLY_TIMEOUT_SECONDS = 60  # Or twice the wait for the lock, if that is longer.

_POLLS_BEFORE_LISTENING_AGAIN = 40
_SAME_TIME = timedelta(seconds=1)
_WRITER_LOCK = int.from_bytes(b"spanseal")
# Without these a dead server or a cut cable holds a call for a quarter of an hour. The URL can override them.
_TIMEOUTS = {"connect_timeout": 10, "keepalives_idle": 10, "keepalives_interval": 5, "tcp_user_timeout": 30_000}
# Every setting ends with its transaction, since behind a pooler the next one on this session is someone else's.
_SETTINGS = "SELECT set_config('search_path', 'spanseal', true), set_config('lock_timeout', ?, true)"
# Every commit is synced. The idle timeout frees the lock when a worker freezes while holding it.
_WRITERS_SETTINGS = f"""{_SETTINGS}, set_config('idle_in_transaction_session_timeout', '120s', true),
    CASE WHEN current_setting('synchronous_commit') != 'remote_apply'
    THEN set_config('synchronous_commit', 'on', true) END"""
_CLOCK_AND_PROCESS = "extract(epoch FROM clock_timestamp())::float8, pg_backend_pid()"
_LOCK = f"SELECT {_CLOCK_AND_PROCESS}, txid_current() FROM pg_advisory_xact_lock({_WRITER_LOCK})"  # noqa: S608
_WRITES_TO = re.compile(r"(?:INSERT INTO|UPDATE|DELETE FROM) (\w+)")
# Each as (privilege, role), with the role as SQL spells it.
_GRANTS = """
    SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END FROM aclexplode(({}))
"""
_OF_A_TABLE = "SELECT relacl FROM pg_class WHERE oid = '{}'::regclass"
_OF_THE_INDEX = "SELECT attacl FROM pg_attribute WHERE attrelid = 'decisions'::regclass AND attname = 'status'"


class Postgres(Database[psycopg.Connection[Row]]):
    driver_errors = (psycopg.Error,)
    value_errors = (psycopg.DataError, psycopg.errors.ProgramLimitExceeded)
    syncs_every_commit = True

    def __init__(self, url: str, writable: bool, lock_timeout: float) -> None:
        super().__init__(lock_timeout)
        self._writable = writable
        self._asked_at: float | None = None  # When the statement that is under way was sent.
        self._answered: dict[Query, list[Row]] = {}  # Each until a write may have changed it.
        self._unsent: list[Query] = []
        self._prepared: Prepared | None = None  # Once the session is known to be the connection's own.
        self._clock_offset = time.time() - time.monotonic()
        try:
            settings: dict[str, Any] = conninfo_to_dict(url)
        except (psycopg.Error, ValueError):
            settings = {}
        address = [str(settings.get(part, "")) for part in ("host", "port", "dbname")]
        # libpq's own complaint would quote the URL. An "@" past the user means that the password spilled over.
        if not settings or "@" in "".join(address):
            raise LedgerUnavailable(
                "The ledger's PostgreSQL URL cannot be read. Percent-encode @, / and % in the password."
            )
        primary = {"target_session_attrs": "read-write"} if writable else {}  # The URL may name standbys too.
        self._settings: dict[str, Any] = _TIMEOUTS | primary | settings | {"client_encoding": "UTF8"}
        self.name = f"postgresql://{':'.join(filter(None, address[:2]))}/{address[2]}"

    def run(self, sql: str, *parameters: object) -> list[Row]:
        if not sql.startswith("SELECT"):
            self._will_write(sql)
        elif (sql, parameters) in self._answered:
            return self._answered[sql, parameters]
        return self._ask(sql, *parameters)

    def run_many(self, sql: str, rows: Sequence[Row]) -> None:
        self.run_later(sql, rows)
        self.send()

    def run_later(self, sql: str, rows: Sequence[Row], changes: Changes | None = None) -> None:
        self._will_write(sql, changes if rows else {})
        self._unsent += [(sql, row) for row in rows]

    def alert(self) -> None:
        self._unsent.append(("NOTIFY spanseal", ()))

    def alerts(self, seconds: float) -> Generator[bool, None, None]:
        """It takes a connection of its own. Without one that can listen, it falls back on saying yes."""
        while True:
            with suppress(psycopg.Error), self._open() as connection:
                if _is_pooled(connection, *connection.execute("SELECT pg_backend_pid()").fetchall()[0]):
                    break
                connection.execute("LISTEN spanseal")
                yield True
                while True:
                    yield bool(list(connection.notifies(timeout=seconds, stop_after=1)))
            yield from islice(super().alerts(seconds), _POLLS_BEFORE_LISTENING_AGAIN)
        yield from super().alerts(seconds)

    def now(self) -> datetime:
        """The server's, as it was at the last BEGIN, and the time since."""
        return datetime.fromtimestamp(time.monotonic() + self._clock_offset, UTC)

    @property
    def skew(self) -> timedelta:
        skew = self.now() - datetime.now(UTC)
        return skew if abs(skew) > _SAME_TIME else timedelta()

    def send(self) -> None:
        if self._unsent:
            self._exchange()

    def was_committed(self, transaction_id: int) -> bool:
        if transaction_id >= (self.transaction_id or 0):  # A crash made the server forget it.
            return False
        return self.run("SELECT txid_status(?)", transaction_id) == [("committed",)]

    def carry_grants(self, tables: Mapping[str, str]) -> None:
        [(owner,)] = self.run("SELECT relowner::regrole::text FROM pg_class WHERE oid = 'ledger'::regclass")
        statements = [f"ALTER TABLE {table} OWNER TO {owner}" for table in tables]
        for table, like in tables.items():
            grants = self.run(_GRANTS.format(_OF_A_TABLE.format(like)))
            statements += [f"GRANT {right} ON {table} TO {role}" for right, role in grants]
        for right, role in self.run(_GRANTS.format(_OF_THE_INDEX)):
            statements.append(f"GRANT {right} (rule_id, reviewer) ON decisions TO {role}")
        self.send()
        for statement in statements:
            with self._asking() as connection:  # Not through `run`: a role's name can hold a question mark.
                connection.execute(statement)

    def stream(self, sql: str, *parameters: object) -> Iterator[Row]:
        name = f"rows_{secrets.token_hex(4)}"
        self._unsent.append((f"DECLARE {name} NO SCROLL CURSOR FOR {sql}", parameters))
        while rows := self._ask(f"FETCH 1000 FROM {name}"):
            yield from rows
        self._unsent.append((f"CLOSE {name}", ()))  # A table cannot be altered while a cursor is open on it.

    def tables(self) -> set[str]:
        return {name for (name,) in self.run("SELECT tablename FROM pg_tables WHERE schemaname = 'spanseal'")}

    def create(self, statements: Sequence[str]) -> None:
        # CREATE SCHEMA IF NOT EXISTS would demand a privilege that an existing schema makes needless.
        if not self.one("SELECT 1 FROM pg_namespace WHERE nspname = 'spanseal'"):
            self.run("CREATE SCHEMA spanseal")
        for statement in statements:
            self.run(statement.replace("BLOB", "BYTEA").replace("INTEGER", "BIGINT").removesuffix("WITHOUT ROWID"))

    def _will_write(self, sql: str, changes: Changes | None = None) -> None:
        self.before_write()
        if changes is None:
            self._answered = {query: rows for query, rows in self._answered.items() if _spares(sql, query[0])}
        for query, change in (changes or {}).items():
            if (rows := self._answered.pop(query, None)) is not None and change:
                self._answered[query] = change(rows)

    def _ask(self, sql: str, *parameters: object) -> list[Row]:
        return self._exchange((sql, parameters))[-1]

    def _exchange(self, *queries: Query, recurs: bool = False) -> list[list[Row]]:
        """One round trip. The writes that wait go first in it."""
        unsent, self._unsent = self._unsent, []
        with self._asking() as connection:
            return exchange(connection, [*unsent, *queries], self._prepared if recurs else None)

    def _open(self) -> psycopg.Connection[Row]:
        return psycopg.connect(autocommit=True, prepare_threshold=None, **self._settings)

    def _connect(self) -> psycopg.Connection[Row]:
        connection, self._prepared = self._open(), None
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            raise LedgerUnavailable(f"The database {self.name} has the encoding {encoding}. A ledger needs UTF8.")
        if self._writable:  # An audit of a large ledger may take its time.
            threading.Thread(target=self._watch, args=[connection], name="spanseal-watchdog", daemon=True).start()
        return connection

    @contextmanager
    def _asking(self) -> Iterator[psycopg.Connection[Row]]:
        connection, self._asked_at = self.connection, time.monotonic()
        try:
            yield connection
        finally:
            self._asked_at = None

    def _watch(self, connection: psycopg.Connection[Row]) -> None:
        """Cuts the line to a server that has frozen. Its kernel still answers, so no TCP time-out would."""
        while not connection.closed:
            patience = REPLY_TIMEOUT_SECONDS * max(1, self.lock_timeout / LOCK_TIMEOUT_SECONDS)
            if (asked_at := self._asked_at) and time.monotonic() - asked_at > patience:
                with suppress(OSError, psycopg.Error), socket.socket(fileno=socket.dup(connection.fileno())) as line:
                    line.shutdown(socket.SHUT_RDWR)
            time.sleep(1)

    @contextmanager
    def _transaction(self, mode: Mode, ahead: Iterable[Query]) -> Iterator[None]:
        self._begin(mode, sorted(set(ahead), key=itemgetter(0)))
        try:
            yield
            self._answered = {}
            self._exchange(("COMMIT", ()), recurs=True)
        except BaseException:
            self._answered, self._unsent = {}, []
            if self._connection and not self._connection.broken:
                try:
                    self._ask("ROLLBACK")
                except psycopg.Error:
                    self.close()
            raise

    def _begin(self, mode: Mode, ahead: Sequence[Query]) -> None:
        is_reading, timeout = mode == "read", str(max(1, round(self.lock_timeout * 1000)))
        begin = [
            (f"BEGIN ISOLATION LEVEL {'REPEATABLE READ READ ONLY' if is_reading else 'READ COMMITTED'}", ()),
            (_SETTINGS if is_reading else _WRITERS_SETTINGS, (timeout,)),
            (f"SELECT {_CLOCK_AND_PROCESS}, NULL" if is_reading else _LOCK, ()),
        ]
        try:
            results = self._exchange(*begin, *ahead, recurs=True)
        except psycopg.Error:
            if not (self._connection and self._connection.broken):
                raise
            self.close()  # The server restarted while we were idle. Nothing was written, so try once more.
            results = self._exchange(*begin, *ahead)
        _, _, [(now, process, transaction_id)], *answers = results
        if self._prepared is None and not _is_pooled(self.connection, process):
            self._prepared = {}
        self._answered = dict(zip(ahead, answers, strict=True))
        self._clock_offset, self.transaction_id = now - time.monotonic(), transaction_id or self.transaction_id

    def _failure(self, error: Exception) -> LedgerUnavailable:
        text = str(error).partition("\n")[0]
        if password := self._settings.get("password"):
            text = text.replace(password, "***")
        message = f"The ledger {self.name} failed: {text}."
        if isinstance(error, psycopg.errors.InsufficientPrivilege):
            return NotPermitted(message)
        return (LedgerUnavailable if self._connection and not self._connection.broken else Interrupted)(message)


def _is_pooled(connection: psycopg.Connection[Row], server_process: int) -> bool:
    """A pooler makes up the process id that it greets with. Nothing may stay behind on its sessions."""
    return connection.info.backend_pid != server_process


@lru_cache(maxsize=1024)
def _spares(write: str, query: str) -> bool:
    """Whether the write is to a table that the query does not name."""
    table = _WRITES_TO.match(write)
    return table is not None and not re.search(rf"\b{table[1]}\b", query)
