"""The shared ledger: the schema `spanseal` of a PostgreSQL database."""

import secrets
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from spanseal.errors import LedgerUnavailable
from spanseal.ledger.database import LOCK_TIMEOUT_SECONDS, Database, Mode, Row

REPLY_TIMEOUT_SECONDS = 60  # Or twice the wait for the lock, if that is longer.

_WRITER_LOCK = int.from_bytes(b"spanseal")
# Without these a dead server or a cut cable holds a call for a quarter of an hour. The URL can override them.
_TIMEOUTS = {"connect_timeout": 10, "keepalives_idle": 10, "keepalives_interval": 5, "tcp_user_timeout": 30_000}
_SESSION = """
    SET search_path = spanseal;
    SET lock_timeout = {milliseconds};
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') != 'remote_apply'
"""
_BEGIN_READING = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
# Every commit is synced. The idle timeout frees the lock when a worker freezes while holding it.
_BEGIN_WRITING = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '120s';
    SELECT pg_advisory_xact_lock({_WRITER_LOCK})
"""


class Postgres(Database[psycopg.Connection[Row]]):
    driver_errors = (psycopg.Error,)
    value_errors = (psycopg.DataError, psycopg.errors.ProgramLimitExceeded)

    def __init__(self, url: str, writable: bool, lock_timeout: float) -> None:
        super().__init__(lock_timeout)
        self._writable = writable
        self._asked_at: float | None = None  # When the statement that is under way was sent.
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
        self._settings: dict[str, Any] = _TIMEOUTS | settings | {"client_encoding": "UTF8"}
        self.name = f"postgresql://{':'.join(filter(None, address[:2]))}/{address[2]}"

    def run(self, sql: str, *parameters: object) -> list[Row]:
        with self._asking() as connection:
            cursor = connection.execute(sql.replace("?", "%s"), parameters or None)
        return cursor.fetchall() if cursor.description else []

    def run_many(self, sql: str, rows: Sequence[Row]) -> None:
        with self._asking() as connection:
            connection.cursor().executemany(sql.replace("?", "%s"), rows)

    def stream(self, sql: str, *parameters: object) -> Iterator[Row]:
        name = f"rows_{secrets.token_hex(4)}"
        psycopg.ClientCursor(self.connection).execute(
            f"DECLARE {name} NO SCROLL CURSOR FOR {sql.replace('?', '%s')}", parameters
        )
        while rows := self.run(f"FETCH 1000 FROM {name}"):
            yield from rows

    def tables(self) -> set[str]:
        return {name for (name,) in self.run("SELECT tablename FROM pg_tables WHERE schemaname = 'spanseal'")}

    def create(self, statements: Sequence[str]) -> None:
        # CREATE SCHEMA IF NOT EXISTS would demand a privilege that an existing schema makes needless.
        if not self.one("SELECT 1 FROM pg_namespace WHERE nspname = 'spanseal'"):
            self.run("CREATE SCHEMA spanseal")
        for statement in statements:
            self.run(statement.replace("BLOB", "BYTEA").replace("INTEGER", "BIGINT").removesuffix("WITHOUT ROWID"))

    def _connect(self) -> psycopg.Connection[Row]:
        connection = psycopg.connect(autocommit=True, **self._settings)
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            raise LedgerUnavailable(f"The database {self.name} has the encoding {encoding}. A ledger needs UTF8.")
        connection.execute(_SESSION.format(milliseconds=max(1, round(self.lock_timeout * 1000))))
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

    def _begin(self, mode: Mode) -> None:
        statement = _BEGIN_READING if mode == "read" else _BEGIN_WRITING
        with self._asking() as connection:
            try:
                connection.execute(statement, prepare=False)
                return
            except psycopg.Error:
                if not connection.broken:
                    raise
        self.close()  # The server restarted while we were idle. Nothing was sent, so try once more.
        with self._asking() as connection:
            connection.execute(statement, prepare=False)

    def _explain(self, error: Exception) -> str:
        text = str(error).partition("\n")[0] + "."
        password = self._settings.get("password")
        return text.replace(password, "***") if password else text
