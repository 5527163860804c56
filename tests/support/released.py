"""Release 0.1.0, from this repository's history, to run beside today's code."""

import io
import os
import shutil
import subprocess
import zipfile

import pytest

from support.world import ROOT

COMMIT = "ffca6f5"


def environment(folder):
    """Unpacks the release into `folder`. A Python that is started with the result imports it as `spanseal`."""
    _archive("src").extractall(folder)
    return os.environ | {"PYTHONPATH": str(folder / "src")}


def file(path):
    return _archive(path).read(path).decode()


def _archive(path):
    command = ["git", "-C", ROOT, "archive", "--format=zip", COMMIT, path]
    archive = subprocess.run(command, capture_output=True) if shutil.which("git") else None
    if not archive or archive.returncode:
        pytest.skip(f"the released commit {COMMIT} is not in this checkout's history")
    return zipfile.ZipFile(io.BytesIO(archive.stdout))
