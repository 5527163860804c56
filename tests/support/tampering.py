"""Runs each test that edits a ledger's evidence twice: as it is written, and on a ledger that was archived first."""

import inspect
import re
from functools import cache

import pytest

from spanseal.audit.periods import archiving

from support.world import World

SKIPPED = pytest.StashKey[bool]()
_EDIT = (
    r"(UPDATE|DELETE FROM|INSERT INTO) "
    r"(events|decisions(?! SET seed)|traces|head(?! SET clock)|public_keys|halts|core_ids)\b"
)
_IN_A_TEST = re.compile(rf"{_EDIT}|ALTER_A_VERDICT|delete_decision\(|hide_the_payment\(")
# It needs every event to reach a sink, and its edit is only a way to get an alarm.
_LEFT_OUT = {"test_a_sink_that_was_down_gets_its_events_and_its_alarm_later"}


@cache
def _has_an_edit(module):
    return bool(_IN_A_TEST.search(inspect.getsource(module)))


def pytest_generate_tests(metafunc):
    if not _has_an_edit(metafunc.module):  # Finding where a test ends is slow.
        return
    source = inspect.getsource(metafunc.function)
    archives_itself = re.search(r"\barchive\b", source)
    if _IN_A_TEST.search(source) and not archives_itself and metafunc.function.__name__ not in _LEFT_OUT:
        metafunc.parametrize("archived_first", [False, True], ids=["whole", "archived"], indirect=True)


@pytest.fixture(autouse=True)
def archived_first(request):
    """Archives the whole log just before the first edit, or sooner if the test calls this with its world.

    Every decision stays in the ledger, as a retained one would. The call says whether this is the second run.
    """
    if not getattr(request, "param", False):
        yield lambda world: False
        return
    sql, archived = World.sql, set()

    def archive(world):
        if world.ledger not in archived:
            archived.add(world.ledger)
            made = world.cli("archive", "--before", "0s", "-o", world.folder / "first.zip")
            assert "holds events 1 to" in made.output, made.output
        return True

    def edit(world, statement, *parameters):
        if re.match(rf"{_EDIT}|UPDATE ledger", statement):
            archive(world)
        return sql(world, statement, *parameters)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(World, "sql", edit)
        patch.setattr(archiving, "_is_unfinished", lambda _: True)
        yield archive
    assert archived or request.node.stash.get(SKIPPED, False), "The test never edited the evidence."
