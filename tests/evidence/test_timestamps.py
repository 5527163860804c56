from datetime import datetime, timedelta, timezone

import pytest

from spanseal.evidence.events import timestamp


class OfALibrary(datetime):
    """As pendulum's and freezegun's are."""


@pytest.mark.parametrize("kind", [datetime, OfALibrary])
@pytest.mark.parametrize("microseconds", [0, 1000, 123456])
def test_a_time_is_written_in_utc_at_a_fixed_width(kind, microseconds):
    moment = kind(2026, 1, 2, 3, 4, 5, microseconds, timezone(timedelta(hours=2)))
    assert timestamp(moment) == f"2026-01-02T01:04:05.{microseconds:06}+00:00"
