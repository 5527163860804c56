"""The protocol's official suite, directly and through the gateway. `make conformance` runs this file."""

import json
import re
import subprocess

import pytest

from support.gateway import CONFORMING, command, listening, node


def checks(url, revision, folder):
    """By scenario, the outcome of each check."""
    run = [*node("conformance"), "server", "--url", url, "--requirements", revision, "--output-dir", folder]
    ran = subprocess.run(run, capture_output=True, text=True, cwd=folder.parent, timeout=1500)
    found = {}
    for path in folder.glob("*/checks.json"):
        listed = json.loads(path.read_text())
        scenario = re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*", "", path.parent.name)
        found[scenario] = sorted((each["id"], each["status"]) for each in listed if each["status"] != "INFO")
    assert ran.returncode == 0, ran.stdout[-6000:]  # Every scenario that the revision requires has passed.
    return found


@pytest.mark.parametrize("revision", ["2025-11-25", "2026-07-28"])
def test_the_results_are_the_same_through_the_gateway_as_directly(world, revision):
    with listening([*CONFORMING, "http"]) as server:
        direct = checks(server, revision, world.folder / "direct")
        assert len(direct) >= 30
        for name, upstream in (("http", ["--upstream", server]), ("stdio", ["--", *CONFORMING])):
            with listening(command(world, "--listen", 0, "--json", *upstream)) as gateway:
                assert checks(gateway, revision, world.folder / name) == direct, name
    assert "executed" in world.statuses()
    world.assert_verifies()
