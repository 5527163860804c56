"""Names that look the same are one person's."""

import asyncio
from contextlib import suppress

import pytest

from spanseal import Denied
from spanseal.evidence import terms

from support.core import eventually

TWO = "rules: [{id: large, tools: [refund], effect: ask, approvals: 2}]"
DANA = "user:dana lee"


@pytest.mark.parametrize(
    "unseen", "\u200b\u200d\u2060\ufeff\u00ad\u202e\u034f\ufe0f\u3164\u2800\U000e0041\x1b", ids=ascii
)
def test_a_character_that_does_not_show_makes_no_other_person(unseen):
    assert {terms.person(DANA[:n] + unseen + DANA[n:]) for n in range(len(DANA) + 1)} == {DANA}


def test_spacing_makes_no_other_person_and_a_letter_does():
    assert terms.person("user:dana \u00a0lee") == DANA != terms.person("user:dan\u00e1 lee")


async def approve(world, *reviewers):
    """How many approvals the call still lacked after these."""
    bridge = world.bridge(TWO, ask_timeout=60)
    with bridge.acting_for("user:alice"):
        calling = asyncio.create_task(bridge.guard(name="refund")(world.get_order)(7))
    await asyncio.to_thread(eventually, bridge.approvals.pending)
    (call,) = bridge.approvals.pending()
    for reviewer in reviewers:
        with suppress(Denied):
            bridge.record_human_review(call.decision_id, reviewer=reviewer, approved=True)
    if missing := bridge.approvals.get(call.decision_id).missing:
        calling.cancel()
    await asyncio.wait([calling])
    return missing


async def test_a_zero_width_space_gives_neither_a_second_approval_nor_ones_own(world):
    assert (await approve(world, "user:dana", "user:dana\u200b", "user:ali\u200bce"), world.ran) == (1, [])


async def test_a_call_that_an_earlier_release_let_run_that_way_verifies_with_a_warning(world, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(terms.person, "__code__", terms.spelling.__code__)
        assert await approve(world, "user:dana", "user:dana\u200b") == 0
    result = world.cli("verify", world.decisions()[0].decision_id)
    assert (result.exit_code, "looks the same" in result.output) == (0, True)
