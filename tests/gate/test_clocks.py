"""Wrong clocks, each for a moment or for long. The simulation mixes them with everything else."""

from datetime import UTC, datetime, timedelta

import pytest

from spanseal.gate import sweeping
from spanseal.testing import call

from support.paused import Paused
from support.plain import denial

POLICY = """
default: allow
retain: [{tools: [refund], for: 400d}]
facts: [{id: ok, tools: [check], key: result.id, value: result.ok, expires: 15m}]
rules:
  - {id: checked, tools: [pay], when: "!facts.ok[args.id]", effect: deny}
  - {id: large, tools: [refund], when: args.amount > 250, effect: ask, expires: 30m}
limits:
  - {id: daily, tools: [refund], per: workspace, window: 24h, sum: args.amount, max: 500}
  - {id: pace, tools: [ping], per: workspace, window: 1m, max: 1}
"""
MINUTE, HOUR, DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)
FAST, SLOW = [2 * HOUR, 25 * HOUR, 730 * DAY], [-6 * MINUTE, -2 * DAY]


class Shop:
    """Each method takes what the clock reads, counted from the beginning."""

    def __init__(self, world, time_machine):
        self.world, self._clock, self._began = world, time_machine, datetime.now(UTC)
        self.set(-3 * DAY)
        self.bridge = world.bridge(POLICY)
        self.call(-3 * DAY, "look")

    def set(self, reading):
        self.world.flush()
        self._clock.move_to(self._began + reading, tick=True)

    def call(self, reading, tool, *result, **arguments):
        self.set(reading)
        with self.bridge.run(conversation="c"):
            return denial(self.bridge, tool, *result, **arguments) is None

    def refunds(self, reading):
        """How many of three refunds of 250 are paid."""
        return sum(self.call(reading, "refund", amount=250) for _ in range(3))

    def check(self, reading):
        self.call(reading, "check", {"id": 1, "ok": True})

    def pays(self, reading):
        return self.call(reading, "pay", id=1)

    def count(self, *tables):
        self.world.flush()
        return [self.world.sql(f"SELECT count(*) FROM {table}")[0][0] for table in tables]


@pytest.fixture
def shop(any_world, time_machine, monkeypatch):
    monkeypatch.setattr(sweeping, "SWEEP_INTERVAL_SECONDS", 0)
    return Shop(any_world, time_machine)


@pytest.mark.parametrize("error", SLOW, ids=str)
def test_a_slow_clock_frees_nothing_however_long_it_stays(shop, error):
    assert shop.refunds(0 * DAY) == 2
    assert [shop.refunds(error), shop.refunds(error + 10 * HOUR), shop.refunds(DAY - MINUTE)] == [0, 0, 0]
    assert shop.refunds(DAY + MINUTE) == 2


@pytest.mark.parametrize("error", SLOW, ids=str)
def test_what_is_spent_under_a_slow_clock_counts_for_a_whole_window(shop, error):
    shop.call(0 * DAY, "look")
    assert [shop.refunds(error), shop.refunds(DAY - MINUTE), shop.refunds(DAY + MINUTE)] == [2, 0, 2]


@pytest.mark.parametrize("error", FAST, ids=str)
def test_a_fast_reading_destroys_nothing(shop, error):
    assert shop.refunds(0 * DAY) == 2
    shop.check(0 * DAY)
    assert [shop.refunds(error) > 0, shop.pays(error)] == [error > DAY, False]
    assert (shop.refunds(MINUTE), shop.pays(MINUTE), shop.count("retained")[0] >= 6) == (0, True, True)
    shop.world.assert_verifies()


def test_a_limit_recovers_within_its_window_once_the_clock_is_corrected(shop):
    assert [shop.call(365 * DAY, "ping"), shop.call(0 * DAY, "ping")] == [True, False]
    for minute in (1.1, 2.2, 2000, 2001.1):
        assert [shop.call(minute * MINUTE, "ping") for _ in range(2)] == [True, False]


@pytest.mark.parametrize("error", [10 * MINUTE, *FAST], ids=str)
def test_a_fact_is_not_prolonged_by_a_fast_clock(shop, error):
    shop.check(error)
    shop.call(0 * DAY, "look")
    shop.call(2 * MINUTE, "look")
    later = [16 * MINUTE, error * 0.8 + 16 * MINUTE, error + 7 * MINUTE]
    assert [shop.pays(reading) for reading in sorted(later)] == [False] * 3


def test_a_slow_clock_can_use_a_fact_and_does_not_bring_one_back(shop):
    shop.check(0 * DAY)
    assert [shop.pays(-6 * MINUTE), shop.pays(16 * MINUTE), shop.pays(10 * MINUTE)] == [True, False, False]


def test_a_halt_holds_after_a_fast_reading_and_is_not_shortened_by_a_slow_one(shop):
    shop.call(0 * DAY, "look")
    shop.set(-6 * MINUTE)
    shop.world.cli("halt", "--for", "1h", "--tool", "ping", "--reason", "Fraud.")
    shop.call(2 * HOUR, "look")
    assert [shop.call(reading * MINUTE, "ping") for reading in (1, 59, 61)] == [False, False, True]
    shop.world.assert_verifies()


@pytest.mark.parametrize(
    ("asked", "other", "resumed", "runs"),
    [(0, 25 * 60, 1, True), (0, 1, -6, True), (0, 31, 25, False), (25 * 60, 0, 20 * 60, False)],
)
async def test_an_approval_is_neither_ended_nor_prolonged_by_a_wrong_reading(shop, asked, other, resumed, runs):
    paused = Paused(shop.world, lambda agent, message="Go", **options: agent.run(message, **options))
    shop.set(asked * MINUTE)
    await paused.start(call("refund", order=1, amount=300), POLICY)
    answer = await paused.approve()
    shop.call(other * MINUTE, "look")
    shop.set(resumed * MINUTE)
    await paused.resume(answer)
    assert bool(shop.world.ran) == runs


def test_what_has_ended_is_destroyed_once_the_clock_has_kept_to_its_jump(shop):
    shop.refunds(0 * DAY)
    shop.check(0 * DAY)
    tables = ("retained", "facts", "spending", "budgets")
    shop.call(401 * DAY, "look")
    assert shop.count(*tables) == [3, 1, 2, 1]
    shop.call(402 * DAY + MINUTE, "look")
    assert shop.count(*tables) == [0, 0, 0, 0]


def test_on_postgresql_the_time_is_the_servers(make_world, postgres_server, server_clock, time_machine):
    server_clock()
    began, shop = datetime.now(UTC), Shop(make_world(postgres_server.new_database()), time_machine)
    assert [shop.refunds(0 * DAY), shop.refunds(25 * HOUR)] == [2, 0]
    dates = [body.occurred_at for entry in shop.world.decisions() for body in shop.world.events(entry)]
    assert all(abs(datetime.fromisoformat(date) - began) < HOUR for date in dates)


def test_a_run_that_was_abandoned_ends_says_so_and_can_be_archived(shop):
    abandoned, resumed = shop.bridge.run("dies"), shop.bridge.run("sleeps")
    for block in (abandoned, resumed):
        block.__enter__()
        denial(shop.bridge, "look")
        block._entered.close()
    for day in (2, 3):
        shop.call(day * DAY, "look")
    assert shop.world.statuses("run")[1:3] == ["open", "open"]
    for day in (5, 6):
        shop.call(day * DAY, "look")
    resumed.__exit__(None)
    assert shop.world.statuses("run")[1:3] == ["abandoned", "completed"]
    assert "Nothing was heard of the run" in shop.world.cli("show", shop.world.decisions("run")[1].decision_id).output

    shop.set(30 * DAY)
    assert shop.world.cli("archive", "--before", "10d", "-o", "old.zip").exit_code == 0
    assert shop.world.decisions("run") == shop.world.decisions() == []
    shop.world.assert_verifies()
