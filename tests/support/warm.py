"""Starts Python programs by forking a Python that has done its imports, which saves a second or two each time.

Each is still a child of the test, with its own id, streams, signals and exit. A program starts in the ordinary way if
it could tell the difference: it looks at what is imported, or it is given an option or a variable that Python or a
library may read as it loads. `--cold` starts them all in that way.
"""

import ctypes
import inspect
import json
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

_PRODUCT = (
    *("spanseal.bridge", "spanseal.adapters.agent_framework.runs", "spanseal.testing", "spanseal.ledger.postgres"),
    *("spanseal.cli.main", "spanseal.cli.verify", "agent_framework._agents", "opentelemetry.sdk.metrics"),
)
_MCP_SERVER = ("mcp.server.mcpserver", "anyio._backends._asyncio")
_LOOKS_AT_IMPORTS = re.compile(r"sys\.(modules|meta_path)|__import__")
_READ_AT_RUN_TIME = ("SPANSEAL_", "PYTEST_", "LOOPGRID_", "BROWSER")
_CHILD_SUBREAPER = 36  # While this is set, Linux hands our descendants' orphans to us.

_start_cold = subprocess.Popen._execute_child
_parameters = inspect.signature(_start_cold)


class Warm:
    def __init__(self):
        self._pid, self._env, self._lock, self._servers = os.getpid(), dict(os.environ), threading.Lock(), {}

    def start(self, process, *arguments):
        asked = _parameters.bind(process, *arguments).arguments
        env = {
            name: os.fsdecode(value) for name, value in (os.environ if asked["env"] is None else asked["env"]).items()
        }
        if not (modules := self._modules_for(asked, env)):
            return _start_cold(process, *arguments)
        umask = int(re.search(r"Umask:\s(\d+)", Path("/proc/self/status").read_text())[1], 8)
        request = {"arguments": [*map(os.fsdecode, asked["args"][1:])], "env": env, "umask": umask}
        request |= {"cwd": str(Path(asked["cwd"] or ".").absolute()), "new_session": asked["start_new_session"]}
        pipes = [asked[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")]
        streams = [own if given == -1 else given for own, given in enumerate([pipes[0], pipes[3], pipes[5]])]
        with self._lock:
            line, prctl = self._line(modules), ctypes.CDLL(None).prctl
            prctl(_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                socket.send_fds(line, [json.dumps(request).encode()], streams)
                process.pid, process._child_created = int(line.recv(32)), True
            finally:
                prctl(_CHILD_SUBREAPER, 0, 0, 0, 0)
        return process._close_pipe_fds(*pipes)

    def _modules_for(self, asked, env):
        special = any(asked[name] for name in ("shell", "executable", "preexec_fn", "pass_fds", "uid", "gid"))
        if special or os.getpid() != self._pid or not isinstance(asked["args"], list | tuple):
            return None
        if any(self._env.get(name) != value and not name.startswith(_READ_AT_RUN_TIME) for name, value in env.items()):
            return None
        match [*map(os.fsdecode, asked["args"])]:
            case [sys.executable, "-m", "spanseal", *_]:
                return _PRODUCT
            case [sys.executable, "-c", source, *_]:
                pass
            case [sys.executable, script, *_] if (path := Path(asked["cwd"] or ".", script)).is_file():
                source = path.read_text()
            case _:
                return None
        if _LOOKS_AT_IMPORTS.search(source):
            return None
        return _PRODUCT if "spanseal" in source else _MCP_SERVER if "MCPServer" in source else None

    def _line(self, modules):
        if modules not in self._servers:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                program = Path(__file__).parents[1] / "programs" / "warm_python.py"
                command = [sys.executable, program, str(theirs.fileno()), *modules]
                options = {"env": self._env, "pass_fds": [theirs.fileno()], "stdin": subprocess.DEVNULL}
                self._servers[modules] = ours, subprocess.Popen(command, **options)
        return self._servers[modules][0]

    def close(self):
        for line, server in self._servers.values():
            line.close()
            server.kill()
            server.wait()


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every Python program afresh")


@pytest.fixture(scope="session", autouse=True)
def _warm_starts(request, _thrifty_environment):
    warm = Warm()
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux" and not request.config.getoption("--cold"):
            patch.setattr(subprocess.Popen, "_execute_child", lambda *arguments: warm.start(*arguments))
        yield
    warm.close()
