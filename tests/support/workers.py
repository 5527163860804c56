"""Drives tests/programs/worker.py, which is a bridge in a process of its own."""

import json
import subprocess
import sys

from support.world import ROOT


class Worker:
    def __init__(self):
        command = [sys.executable, ROOT / "tests" / "programs" / "worker.py"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.ran, self.errors = [], []

    def open(self, world, policy, *options):
        self.do("close")
        self.ran, self.errors = [], []
        self.do("open", str(world.policy(policy)), world.ledger, str(world.keys), *options)
        assert self.errors == []

    def tell(self, *command):
        print(json.dumps(command), file=self.process.stdin, flush=True)

    def hear(self):
        line = self.process.stdout.readline()
        assert line, f"The worker ended with status {self.process.wait()}."
        reply = json.loads(line)
        self.ran += reply["ran"]
        self.errors += filter(None, [reply["error"]])
        return reply["value"]

    def do(self, *command):
        self.tell(*command)
        return self.hear()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


def together(workers, *command):
    for worker in workers:
        worker.tell(*command)
    for worker in workers:
        worker.hear()
