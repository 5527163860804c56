"""Savings that hold for every test: temporary files in memory, compiled code kept, and less garbage collection."""

import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest

from support.memory import in_memory

sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
INSTALLERS_ENV = dict(os.environ)
THOROUGH = bool(os.environ.get("CI"))  # More random inputs, and every combination where pairs would do.
_ON_DISK = tempfile.gettempdir()


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    config.addinivalue_line("markers", "on_disk: its tmp_path is on a real disk, with real syncs and reused inodes")
    if folder := in_memory():
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", folder)


@pytest.fixture
def tmp_path(request, tmp_path):
    if request.node.get_closest_marker("on_disk"):
        with tempfile.TemporaryDirectory(dir=_ON_DISK) as folder:
            yield Path(folder).resolve()
    else:
        yield tmp_path


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported here lives to the end, so the collector need never look at it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _thrifty_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if folder := in_memory():
            patch.setenv("TMPDIR", folder)
            patch.setattr(tempfile, "tempdir", folder)
        # Only installers talk beyond loopback. Every other client is spared loading the public certificates.
        patch.delenv("SSL_CERT_FILE", raising=False)
        patch.setenv("SSL_CERT_DIR", str(tmp_path_factory.mktemp("authorities")))
        yield
