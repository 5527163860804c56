"""A real PostgreSQL server on loopback, from the programs on this machine."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

PASSWORD = "pw-7f3a9c51"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class Server:
    def __init__(self):
        found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True), shutil.which("initdb")]
        if not found[0]:
            pytest.skip("PostgreSQL's initdb is not installed")
        self.programs = Path(found[0]).resolve().parent
        self.folder = Path(tempfile.mkdtemp(prefix="spanseal-pg-"))
        self.port = free_port()
        self._user = "postgres" if os.geteuid() == 0 else None  # The server refuses to run as root.
        if self._user:
            shutil.chown(self.folder, self._user)
        (self.folder / "password").write_text(PASSWORD)
        self.run("initdb", "-D", "data", "-U", "admin", "-A", "scram-sha-256", "--pwfile=password", "-N", "-E", "UTF8")
        self.start()

    def run(self, program, *arguments):
        command = [self.programs / program, *arguments]
        subprocess.run(command, cwd=self.folder, user=self._user, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        self.run("pg_ctl", "-D", "data", "-l", "log", "-w", "-o", f"-h 127.0.0.1 -p {self.port} -k ''", "start")

    def crash(self):
        self.run("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop")

    def remove(self):
        if (self.folder / "data" / "postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self.folder)

    def url(self, database, user="admin", password=PASSWORD):
        return f"postgresql://{user}:{password}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)
