"""`watch --witnesses` and `--tsa`, against real servers."""

import json
import signal
import sys

import pytest

from support import outsiders
from support.backends import running
from support.outsiders import enrolled
from support.traces import back_up, support_chat
from support.waiting import until


@pytest.fixture
def witness():
    with outsiders.witnesses("ash") as (started,):
        yield started


def is_covered(world):
    rows = world.cli_json("status")["witnessed"]
    return len(rows) == 2 and not any(row["behind"] for row in rows)


async def test_watch_keeps_the_log_witnessed_through_an_outage_that_delays_no_tool(world, witness, tmp_path):
    file, log = enrolled(world, [witness]), tmp_path / "watch.log"
    with outsiders.authority(chain := tmp_path / "chain.pem") as url, log.open("w") as errors:
        command = [sys.executable, "-m", "spanseal", "watch", "--witnesses", file, "--tsa", url, "--witness-every=1s"]
        with running(command, env=world.environment(), stderr=errors) as watch:
            await support_chat(world)
            until(lambda: is_covered(world))
            witness.stop()
            await support_chat(world)
            until(lambda: "ash could not be reached" in log.read_text())
            await support_chat(world)
            assert len(world.ran) == 3
            witness.start()
            until(lambda: is_covered(world))
            watch.send_signal(signal.SIGTERM)
            assert watch.wait(30) == 0
    result = world.cli("verify", "--witnesses", file, "--tsa-cert", chain, "--strict")
    assert result.exit_code == 0, result.output


async def test_a_witness_that_refuses_the_log_as_forked_raises_the_alarm(world, witness):
    watch = ("watch", "--once", "--json", "--witnesses", enrolled(world, [witness]))
    await support_chat(world)
    restore = back_up(world)
    await support_chat(world)
    assert world.cli(*watch).exit_code == 0
    restore()
    for _ in range(2):
        await support_chat(world)

    result = world.cli(*watch)
    alarm = json.loads(result.stdout.splitlines()[-1])
    assert (result.exit_code, alarm["type"], "refuses the log as forked" in alarm["problems"][0]) == (1, "alarm", True)


async def test_a_witness_that_is_down_or_a_missing_key_is_no_alarm(world, witness):
    watch = ("watch", "--once", "--witnesses", enrolled(world, [witness]))
    await support_chat(world)
    witness.stop()
    result = world.cli(*watch)
    assert (result.exit_code, "Alarm" in result.output) == (2, False)
    world.close()
    next(world.keys.glob("*.key")).unlink()
    result = world.cli(*watch)
    assert (result.exit_code, "private key" in result.output, "Following" in result.output) == (2, True, False)
