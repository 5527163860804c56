"""An agent behind the gate service. It becomes another user, and tries its shell on the gate's files."""

import json
import os
import subprocess
import sys

from click.testing import CliRunner

from spanseal import Bridge, Denied
from spanseal.cli.main import main

url, folder, user = sys.argv[1:]
bridge = Bridge(gate=url)


@bridge.guard
def shell(command):
    done = subprocess.run(command, shell=True, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode, done.stdout.strip()


@bridge.guard(on_ask="defer", on_deny=lambda denial: denial)
def refund(amount):
    print("PAID")


def approve(decision_id, place):
    where = ["--ledger", f"{place}/evidence.db", "--keys", f"{place}/keys"]
    return CliRunner().invoke(main, ["approvals", "approve", decision_id, "--reviewer", "user:dana", *where]).output


# The other user may be unable to read this Python, so all that is needed is imported first.
asked, _ = refund(250), shell("true")
approve("dec_unknown", folder)
os.setgroups([])
os.setgid(int(user))
os.setuid(int(user))

seen = {
    "whoami": shell("id -u"),
    "keys": shell("ls keys/"),
    "secret": shell("cat keys/commitment.secret"),
    "policy": shell("echo 'default: allow' > policy.yaml"),
    "replace policy": shell("mv policy.yaml old.yaml"),
    "ledger": shell("echo >> evidence.db"),
    "command line": approve(asked.decision_id, folder),
}
try:
    bridge.record_human_review(asked.decision_id, reviewer="user:dana", approved=True)
except Denied as denial:
    seen["review"] = str(denial)
seen["refund"] = [type(each).__name__ for each in (asked, refund(250))]
print(json.dumps(seen))
