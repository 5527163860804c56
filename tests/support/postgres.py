"""A real PostgreSQL server on loopback, from the programs on this machine."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from support.memory import in_memory

PASSWORD = "pw-7f3a9c51"

_given = set()


def free_port():
    """Never the same one twice: until its server binds a port, the system may offer it again."""
    while True:
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            port = listener.getsockname()[1]
        if port not in _given:
            _given.add(port)
            return port


def programs():
    found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True), shutil.which("initdb")]
    if not found[0]:
        pytest.skip("PostgreSQL's initdb is not installed")
    return Path(found[0]).resolve().parent


class Server:
    def __init__(self):
        self.programs = programs()
        self.folder = Path(tempfile.mkdtemp(prefix="spanseal-pg-", dir=in_memory()))
        self.databases, self._admin = [], None
        self.port = free_port()
        self._user = "postgres" if os.geteuid() == 0 else None  # The server refuses to run as root.
        if self._user:
            shutil.chown(self.folder, self._user)
        (self.folder / "password").write_text(PASSWORD)
        # SCRAM is slow on purpose, and the tests connect thousands of times. The pooler asks for it.
        self.run("initdb", "-D", "data", "-U", "admin", "-A", "md5", "--pwfile=password", "-N", "-E", "UTF8")
        self.start()

    def run(self, program, *arguments):
        command = [self.programs / program, *arguments]
        subprocess.run(command, cwd=self.folder, user=self._user, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c autovacuum=off -c shared_buffers=16MB -c max_wal_size=64MB"
        self.run("pg_ctl", "-D", "data", "-l", "log", "-w", "-o", options, "start")

    def crash(self):
        if self._admin:
            self._admin.close()
        self.run("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop")

    def remove(self):
        if (self.folder / "data" / "postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self.folder)

    def url(self, database, user="admin", password=PASSWORD):
        return f"postgresql://{user}:{password}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"test_{secrets.token_hex(4)}"
        copied = " STRATEGY file_copy" if self._connection().info.server_version >= 150000 else ""
        self._connection().execute(f"CREATE DATABASE {name}{copied}")
        self.databases.append(name)
        return self.url(name)

    def drop_databases(self):
        while self.databases:
            self._connection().execute(f"DROP DATABASE IF EXISTS {self.databases.pop()} WITH (FORCE)")

    def _connection(self):
        with suppress(AttributeError, psycopg.OperationalError):  # There is none yet, or a test has cut it.
            self._admin.execute("")
            return self._admin
        self._admin = psycopg.connect(self.url("postgres"), autocommit=True)
        return self._admin

    @contextmanager
    def pooler(self, url):
        """PgBouncer in transaction mode, with one session that all its clients share. Yields the URL through it."""
        program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
        if not program:
            pytest.skip("PgBouncer is not installed")
        port = free_port()
        (self.folder / "users.txt").write_text(f'"admin" "{PASSWORD}"\n')
        (self.folder / "pooler.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users.txt\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        with subprocess.Popen([program, "-q", "pooler.ini"], cwd=self.folder, user=self._user) as process:
            try:
                while process.poll() is None and not _listens(port):
                    time.sleep(0.02)
                yield url.replace(f":{self.port}/", f":{port}/")
            finally:
                process.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
