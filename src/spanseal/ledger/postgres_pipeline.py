"""Sends many statements to PostgreSQL in one packet, through psycopg's wrapper of libpq.

psycopg's own pipeline sends each by itself and makes a cursor for it, all while other writers wait for the lock.
https://www.postgresql.org/docs/current/libpq-pipeline-mode.html
"""

import itertools
import re
import secrets
import selectors
from collections.abc import Iterator, Sequence
from functools import lru_cache

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ConnStatus, ExecStatus
from psycopg.pq.abc import PGconn, PGresult

from spanseal.ledger.database import Query, Row

Prepared = dict[tuple[str, tuple[int, ...] | None], bytes]  # A session's names for statements, by text and types.
# Only a statement with no index to choose is kept. A plan from when a table was small could outlast that.
_HAS_ONE_PLAN = re.compile(r"(SELECT|INSERT|UPDATE)(?!.*WHERE)", re.DOTALL)


def exchange(
    connection: psycopg.Connection[Row], queries: Sequence[Query], prepared: Prepared | None
) -> list[list[Row]]:
    """The rows of each, after one round trip. It raises the first error, and then none of the later ones has run.

    Without `prepared`, no statement stays behind on the session.
    """
    line, values, names, unnamed = connection.pgconn, Transformer(connection), dict(prepared or {}), None
    dumped = [
        (sql, values.dump_sequence(row, [PyFormat.AUTO] * len(row)), values.types, values.formats)
        for sql, row in queries
    ]
    is_answer = []
    try:
        line.enter_pipeline_mode()
        for sql, parameters, types, formats in dumped:
            if (statement := (sql, types)) not in names and statement != unnamed:
                if prepared is not None and _HAS_ONE_PLAN.match(sql):
                    names[statement] = secrets.token_hex(8).encode()
                else:
                    unnamed = statement
                line.send_prepare(names.get(statement, b""), _numbered(sql), types)
                is_answer.append(False)
            line.send_query_prepared(names.get(statement, b""), parameters, formats)
            is_answer.append(True)
        line.pipeline_sync()
        results = list(_results(line))
        line.exit_pipeline_mode()
    except BaseException:
        line.finish()  # Nothing else can be asked while replies are unread.
        raise
    for result in results:
        if result.status == ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result)
    if prepared is not None:
        prepared.update(names)
    return [_rows(values, result) for result in itertools.compress(results, is_answer)]


def _results(line: PGconn) -> Iterator[PGresult]:
    with selectors.DefaultSelector() as selector:
        selector.register(socket := line.socket, selectors.EVENT_READ)
        while line.status == ConnStatus.OK:
            if (is_sending := line.flush()) or line.is_busy():
                selector.modify(socket, selectors.EVENT_READ | (selectors.EVENT_WRITE if is_sending else 0))
                selector.select()
                line.consume_input()
            elif result := line.get_result():
                if result.status == ExecStatus.PIPELINE_SYNC:
                    return
                yield result
    raise psycopg.OperationalError("the connection is lost")


def _rows(values: psycopg.abc.Transformer, result: PGresult) -> list[Row]:
    if not result.ntuples:
        return []
    values.set_pgresult(result)
    return values.load_rows(0, result.ntuples, tuple)


@lru_cache(maxsize=256)
def _numbered(sql: str) -> bytes:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql).encode()
