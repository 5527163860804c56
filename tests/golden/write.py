"""Has a release write its golden files: `python tests/golden/write.py VERSION`. It needs git history and PostgreSQL.

Run it once for each released ledger version. The keys that it leaves are for tests, and protect nothing.
"""

import gzip
import json
import os
import re
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from subprocess import check_output

import time_machine
from click.testing import CliRunner
from shop import Shop

from spanseal import Bridge
from spanseal.cli.main import main
from spanseal.ledger.location import Location
from spanseal.ledger.records import Filter

HERE = Path(__file__).resolve().parent
COMMITS = {1: "ffca6f5", 2: "603d0c7"}
POLICY = """\
default: allow
pins: all
rules:
  - {id: large, tools: [refund], when: args.amount > 100, effect: ask, reviewers: ["user:dana"]}
  - {id: tainted, tools: [send_email], when: "'get_order' in history", effect: deny}
"""
SINCE_VERSION_2 = """\
  - {id: too-much, tools: [refund], when: "args.amount > facts.paid[args.order]", effect: deny}
facts: [{id: paid, tools: [get_order], key: result.id, value: result.paid}]
retain: [{tools: [refund], for: 400d}]
"""
LIMITS = {"all": "per: workspace, window: 1h", "hourly": "per: subject, window: 1h", "ever": "per: subject"}
LIMITS_WITH_BY = {"order": "per: workspace, by: args.order", "own-order": "per: subject, by: args.order, window: 1h"}


def cli(*arguments):
    result = CliRunner().invoke(main, arguments, input="y\n" * 9, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def story(version, clock):
    """Alice spends 30 of each limit at 09:00 and at 09:40, and Bob 10. The rest happens at 09:40."""
    limits = LIMITS | (LIMITS_WITH_BY if version > 1 else {})
    line = "  - {{id: {0}, tools: [credit], when: args.limit == '{0}', {1}, sum: args.amount, max: 100}}\n"
    lines = "".join(line.format(*limit) for limit in limits.items())
    Path("policy.yaml").write_text(POLICY + (SINCE_VERSION_2 if version > 1 else "") + "limits:\n" + lines)
    with Bridge("policy.yaml") as bridge:
        shop = Shop(bridge)
        assert not shop.runs("send_email")
        cli("pins", "accept", "(local)", "--reviewer", "user:dana")
        assert all(shop.runs("credit", limit=limit, order=7, amount=30) for limit in limits)
        clock.shift(40 * 60)
        cli("keys", "rotate")
        for subject, amount in (("user:alice", 30), ("user:bob", 10)):
            assert all(shop.runs("credit", subject, limit=limit, order=7, amount=amount) for limit in limits)
        saved = {"limits": list(limits), "first": shop.ran[0], "allowed": shop.ran[-1], "session": shop.look_up()}
        saved |= {name: shop.ask() for name in ("used", "approved", "waiting")}
        for name in ("used", "approved"):
            cli("approvals", "approve", saved[name]["id"], "--reviewer", "user:dana")
        shop.resume(saved["used"])
        assert not shop.runs("send_email", session=saved["session"])
    with Location.of().read() as records:
        saved["denied"] = list(records.entries(Filter(kind="tool")))[-1].decision_id
    for name, decision_id in (
        ("allowed", saved["allowed"]),
        ("used", saved["used"]["id"]),
        ("denied", saved["denied"]),
    ):
        cli("export", decision_id, "-o", f"{name}.zip")
    if version > 1:
        cli("halt", "--subject", "user:mallory", "--reason", "Under review.")
        cli("archive", "--before", "2026-03-02T09:20:00Z", "-o", "archive.zip")
        # The one edit: this unsigned column holds the folder that the command ran in.
        with closing(Location.of().database(writable=True)) as database, database.transaction("write"):
            database.run("UPDATE archives SET path = '/srv/shop/archive.zip'")
        cli("export", "--since", "2026-03-02T09:20:00Z", "--disclose", "-o", "extract.zip")
    cli("checkpoint", "-o", "checkpoint.txt")
    cli("verify")
    Path("saved.json").write_text(json.dumps(saved) + "\n")


def resumed_by_another(version, clock):
    """Version 1 let any agent use an approval."""
    Path("policy.yaml").write_text(POLICY.replace("pins: all\n", ""))
    with Bridge("policy.yaml") as bridge:
        paused = (shop := Shop(bridge)).ask()
        cli("approvals", "approve", paused["id"], "--reviewer", "user:dana")
        shop.resume(paused, name="prod-bot")
    Path("saved.json").write_text(json.dumps({"used": paused}) + "\n")


def write(version, source, server):
    shutil.rmtree(out := HERE / f"version-{version}", ignore_errors=True)
    released = os.environ | {"PYTHONPATH": str(source / "src"), "SPANSEAL_KEYS": "keys", "LOGNAME": "operator"}
    url = server.new_database()
    runs = [("sqlite", "story", "ledger.sqlite"), ("postgres", "story", url)]
    for name, play, ledger in runs + [("resumed-by-another", "resumed_by_another", "ledger.sqlite")] * (version == 1):
        (out / name).mkdir(parents=True)
        command = [sys.executable, HERE / "write.py", str(version), play]
        check_output(command, cwd=out / name, env=released | {"SPANSEAL_LEDGER": ledger})
    for leftover in out.glob("*/ledger.sqlite-*"):
        assert leftover.name.endswith("shm") or not leftover.stat().st_size
        leftover.unlink()
    dump = check_output([server.programs / "pg_dump", "--inserts", "--no-owner", url], text=True)
    statements = re.findall(r"(?ms)^(?:CREATE|INSERT|ALTER) .*?;\n", dump)
    (out / "postgres/ledger.sql").write_text("".join(statements))
    manual = "".join(page.read_text() for page in source.glob("docs/*.md"))  # Releases differ in which page has them.
    (grants,) = re.findall(r"(?s)```sql\n(CREATE ROLE .*?)```", manual)
    (out / "grants.sql").write_text(grants)
    if version == 1:
        shutil.copy(source / "src/spanseal/evidence/canonical.py", out / "canonical.py.txt")

    files = [*source.glob("examples/*.yaml"), source / "benchmarks/policy.yaml", source / "src/spanseal/cli/demo.yaml"]
    texts = {f"{path.parent.name}-{path.name}": path.read_text() for path in files} | {"old-words.yaml": OLD_WORDS}
    for page in [source / "README.md", *source.glob("docs/*.md")]:
        blocks = re.findall(r"(?s)```yaml\n(.*?)```", page.read_text())
        texts |= {f"{page.stem}-{n}.yaml": text for n, text in enumerate(blocks) if "jwks" not in text}
    (policies := out / "policies").mkdir()
    for name, text in texts.items():
        (policies / name).write_text(text)
    rulings = check_output([sys.executable, HERE.parent / "programs/rulings.py", policies], env=released)
    (out / "rulings.jsonl.gz").write_bytes(gzip.compress(rulings, mtime=0))
    for name in texts.keys() - {json.loads(line)[0] for line in rulings.splitlines()}:
        (policies / name).unlink()  # It is no policy.


# Words that became variables after version 1.
OLD_WORDS = """rules:
  - {id: a, effect: allow, when: "args.facts.exists(facts, facts == 1) && [args.claims].all(claims, claims.now == 2)"}
  - {id: b, effect: ask, tools: [refund], when: "[3].exists(now, now == 3) && 'facts.x' != tool"}
"""

if __name__ == "__main__":
    version, *play = int(sys.argv[1]), *sys.argv[2:]
    if play:
        with time_machine.travel("2026-03-02T09:00:00+00:00") as clock:
            globals()[play[0]](version, clock)
    else:
        sys.path.append(str(HERE.parent))
        from support.postgres import Server

        server = Server()
        try:
            with tempfile.TemporaryDirectory() as source:
                archive = check_output(["git", "archive", COMMITS[version]], cwd=HERE.parents[1])
                check_output(["tar", "-x", "-C", source], input=archive)
                write(version, Path(source), server)
        finally:
            server.remove()
