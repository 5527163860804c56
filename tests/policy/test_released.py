"""Every policy that release 0.1.0 shipped or documented means what it did."""

import json
import re

from support import released
from support.world import ROOT, run_program

FILES = ("examples/support.yaml", "examples/coding_agent.yaml", "examples/shared_budget.yaml", "benchmarks/policy.yaml")
PAGES = ("policy", "limits", "approvals", "allowlists", "delegation", "pins")
# Words that have since become variables.
OLD_WORDS = """rules:
  - {id: a, effect: allow, when: "args.facts.exists(facts, facts == 1) && [args.claims].all(claims, claims.now == 2)"}
  - {id: b, effect: ask, tools: [refund], when: "[3].exists(now, now == 3) && 'facts.x' != tool"}
"""


def test_each_gives_the_same_rulings_as_in_the_release(tmp_path):
    texts = [*map(released.file, (*FILES, "src/spanseal/cli/demo.yaml")), OLD_WORDS]
    for page in ("README.md", *(f"docs/{name}.md" for name in PAGES)):
        texts += re.findall(r"(?s)```yaml\n(.*?)```", released.file(page))
    (folder := tmp_path / "policies").mkdir()
    for n, text in enumerate(texts):
        (folder / f"{n}.yaml").write_text(text)
    program = ROOT / "tests" / "programs" / "rulings.py"

    then, now = (run_program(program, folder, cwd=tmp_path, env=env) for env in (released.environment(tmp_path), None))

    assert (then.stderr, now.stderr) == ("", "")
    before, after = ([json.loads(line) for line in each.stdout.splitlines()] for each in (then, now))
    assert [(old, new) for old, new in zip(before, after, strict=True) if old != new][:3] == []
    loaded = {row[0] for row in before}
    assert loaded > {f"{n}.yaml" for n in range(len(FILES) + 2)}
    assert {row[2] for row in before} == {"allow", "ask", "deny"}
