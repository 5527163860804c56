"""The package as users get it."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from support.thrift import INSTALLERS_ENV
from support.world import ROOT

pytestmark = pytest.mark.on_disk  # Beside uv's cache, so that it links files and need not copy them.


def run(*command, cwd):
    env = {name: value for name, value in INSTALLERS_ENV.items() if name != "PYTHONPATH"}  # It may name the checkout.
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    run(sys.executable, "-m", "uv", "build", "--wheel", "--python", sys.executable, "-o", folder, ROOT, cwd=folder)
    (built,) = folder.glob("*.whl")
    with zipfile.ZipFile(built) as archive:
        assert "spanseal/py.typed" in archive.namelist()
    return built


def repository(folder):
    """Of the last commit alone, because an installer cannot fetch from a shallow clone."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("git is missing, or this is no git checkout")
    run("git", "archive", "--output", folder / "head.zip", "HEAD", cwd=ROOT)
    shutil.unpack_archive(folder / "head.zip", tree := folder / "repository")
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for step in (["init"], ["add", "."], ["commit", "--message", "All"]):
        run("git", *author, *step, cwd=tree)
    return f"git+{tree.as_uri()}"


def test_the_demo_runs_when_installed_outside_the_checkout_from_a_wheel_and_from_git(tmp_path):
    uv, spanseal = (sys.executable, "-m", "uv", "pip"), tmp_path / "env" / "bin" / "spanseal"
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)

    for source in (wheel, repository):
        (folder := tmp_path / source.__name__).mkdir()
        run(*uv, "install", "--python", "env", source(folder), cwd=tmp_path)

        assert "Verified: 9 decisions and 30 events are intact." in run(spanseal, "demo", cwd=folder)
        assert "denied" in run(spanseal, "log", "--tool", "delete_customer", cwd=folder)
        run(*uv, "uninstall", "--python", "env", "spanseal", cwd=tmp_path)
