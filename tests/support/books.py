"""A ledger with months of calls in it, made by a real bridge under a clock that the test moves."""

import base64
import hashlib
import json
import zipfile
from contextlib import suppress
from datetime import UTC, datetime

from spanseal import Denied
from spanseal.evidence import extracts
from spanseal.evidence.bundles import zipped
from spanseal.ledger.keyring import Keyring

from support.world import POLICY

RETAINING = POLICY + "retain:\n  - {tools: [refund], for: 400d}\n"
FEBRUARY = ("--since", "2030-02-01", "--until", "2030-03-01")


class Books:
    def __init__(self, world, time_machine):
        self.world, self._clock = world, time_machine
        self._files = 0

    def open(self, policy=POLICY, **options):
        self.on("2030-01-01")
        self.bridge = self.world.bridge(policy, **options)
        return self

    def on(self, date):
        self.world.flush()
        self._clock.move_to(datetime.fromisoformat(date).replace(tzinfo=UTC), tick=True)
        if self.world.bridges:
            self.world.keep_time()

    def call(self, tool="refund", bridge=None, subject="user:alice", **arguments):
        """One run with one call, whose id it returns."""
        bridge = bridge or self.bridge
        with bridge.acting_for(subject), bridge.run("support"):
            try:
                with bridge.authorize(tool, arguments or {"order": 1, "amount": 10}) as permit:
                    permit.result, decision_id = "done", bridge.current_decision_id
            except Denied as denial:
                decision_id = denial.decision_id
        self.world.flush()
        return decision_id

    def months(self):
        """The ids of a refund and a denied call on the 10th of January, February and March."""
        ids = {}
        for month in (1, 2, 3):
            self.on(f"2030-0{month}-10")
            ids[month] = [self.call(order=month, amount=month * 10.5), self.call("delete_order", order=month)]
        return ids

    def declare(self, verdict="auto_allowed", **options):
        """A decision of the host's."""
        return self.bridge.start_decision(
            decision_type="refund",
            agent={"id": "support"},
            model={"name": "recorded"},
            authority={"limit": 100},
            context={"ticket": 7},
            proposed_action={"tool": "refund", "arguments": {"order": 7, "amount": 25}},
            policy={"decision": verdict, "policy_id": "host", "version": "1"},
            **options,
        )["decision_id"]

    def use(self, decision_id):
        """Whether the call of a host's decision ran."""
        arguments = {"order": 7, "amount": 25}
        with suppress(Denied), self.bridge.decision_context(decision_id), self.bridge.authorize("refund", arguments):
            return True
        return False

    def file(self, suffix=".zip"):
        self._files += 1
        return self.world.folder / f"file{self._files}{suffix}"

    def extract(self, *options):
        result = self.world.cli("export", *options, "-o", path := self.file())
        assert result.exit_code == 0, result.output
        return path

    def audit(self, *arguments):
        """A command as an auditor runs it: with the public keys, and no ledger."""
        keys = [part for path in self.world.keys.glob("*.pem") for part in ("--key", path)]
        return self.world.cli(*arguments, *keys, locate=False)

    def changed(self, path, change, signed=True):
        """A copy whose files went through `change`. If it is `signed`, the key's holder did it."""
        files = files_of(path)
        change(files)
        if signed:
            manifest = json.loads(files.pop(extracts.MANIFEST))
            del files[extracts.SIGNATURE]
            manifest["files"] = {
                name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in files.items()
            }
            files[extracts.MANIFEST] = text = json.dumps(manifest).encode()
            signature = Keyring(self.world.keys).signer(manifest["key_id"]).sign(extracts.manifest_digest(text))
            files[extracts.SIGNATURE] = base64.b64encode(signature)
        (copy := self.file()).write_bytes(zipped(files))
        return copy


def files_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def lines_of(path, name=extracts.EVENTS):
    return [json.loads(line) for line in files_of(path)[name].splitlines()]
