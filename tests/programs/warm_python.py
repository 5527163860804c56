"""Imports the modules that its arguments name, and then forks to run each program. See tests/support/warm.py."""

import gc
import importlib
import io
import json
import os
import runpy
import socket
import sys
import types


def serve(line):
    """Returns only in a new process, with the arguments that it is to run."""
    while True:
        message, streams, *_ = socket.recv_fds(line, 1 << 20, 3)
        if not message:
            os._exit(0)
        ready, is_ready = os.pipe()
        if not (parent := os.fork()):
            if os.fork():
                os._exit(0)  # Which leaves the new process to the test that asked for it.
            arguments = settle(streams, **json.loads(message))
            os.write(is_ready, b"%d" % os.getpid())
            line.close()
            for descriptor in (ready, is_ready, *streams):
                os.close(descriptor)
            return arguments
        for descriptor in (is_ready, *streams):
            os.close(descriptor)
        os.waitpid(parent, 0)
        line.send(os.read(ready, 32) or b"failed")
        os.close(ready)


def settle(streams, arguments, cwd, env, umask, new_session):
    if new_session:
        os.setsid()
    os.chdir(cwd)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(env)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(streams[number], number)
        like, raw = getattr(sys, name), io.FileIO(number, "w" if number else "r", closefd=False)
        raw.name = like.name
        buffer = io.BufferedWriter(raw) if number else io.BufferedReader(raw)
        stream = io.TextIOWrapper(buffer, like.encoding, like.errors, "\n", line_buffering=number == 2 or raw.isatty())
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    return arguments


def run(first, *rest):
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-m":
        sys.argv[:], sys.path[0] = rest, os.getcwd()  # noqa: PTH109
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv[:], sys.path[0] = [first, *rest[1:]], ""
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        main.__file__ = os.path.abspath(first)  # noqa: PTH100
        sys.argv[:], sys.path[0] = [first, *rest], os.path.dirname(os.path.realpath(first))  # noqa: PTH120
        with io.open_code(main.__file__) as file:
            code = compile(file.read(), main.__file__, "exec")
        exec(code, vars(main))


if __name__ == "__main__":
    gc.disable()
    for module in sys.argv[2:]:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    run(*serve(socket.socket(fileno=int(sys.argv[1]))))
