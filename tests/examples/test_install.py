"""The package as users get it."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from support.world import ROOT


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed_outside_the_checkout(tmp_path, source):
    if source == "wheel":
        run(
            sys.executable,
            "-m",
            "uv",
            "build",
            "--wheel",
            "--python",
            sys.executable,
            "-o",
            tmp_path,
            ROOT,
            cwd=tmp_path,
        )
        (package,) = tmp_path.glob("*.whl")
        with zipfile.ZipFile(package) as wheel:
            assert "spanseal/py.typed" in wheel.namelist()
    elif shutil.which("git") and (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("git, or the checkout's history, is missing")
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    run(sys.executable, "-m", "uv", "pip", "install", "--python", "env", package, cwd=tmp_path)

    output = run(tmp_path / "env" / "bin" / "spanseal", "demo", cwd=tmp_path)

    assert "Verified: 9 decisions and 30 events are intact." in output
    assert "denied" in run(tmp_path / "env" / "bin" / "spanseal", "log", "--tool", "delete_customer", cwd=tmp_path)
