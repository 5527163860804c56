"""The exchanges that were recorded from LoopGrid Core."""

import json

from support.core import route_of
from support.world import shared


def exchanges(name):
    lines = shared(f"loopgrid-core/exchanges/{name}.jsonl").read_text(encoding="utf-8").split("\n")
    return [json.loads(line) for line in lines if line]


def route(exchange):
    return (route_of(exchange["request"]["method"], exchange["request"]["path"]) or (None,))[0]
