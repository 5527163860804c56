import pytest

from support.service import Served


@pytest.fixture
def served(world):
    return Served(world)
