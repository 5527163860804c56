"""Every policy that an earlier release shipped or documented means what it did."""

import gzip
import json

import pytest

from support import released
from support.world import ROOT, run_program


@pytest.mark.parametrize("version", released.VERSIONS)
def test_each_gives_the_same_rulings_as_in_the_release(tmp_path, version):
    folder = released.folder(version)

    now = run_program(ROOT / "tests" / "programs" / "rulings.py", folder / "policies", cwd=tmp_path)

    assert now.stderr == ""
    then = gzip.decompress((folder / "rulings.jsonl.gz").read_bytes())
    before, after = ([json.loads(line) for line in lines.splitlines()] for lines in (then, now.stdout))
    assert {row[0] for row in after} == {row[0] for row in before} > {"examples-support.yaml", "old-words.yaml"}
    assert [(old, new) for old, new in zip(before, after, strict=True) if old != new][:3] == []
    assert {row[2] for row in before} == {"allow", "ask", "deny"}
