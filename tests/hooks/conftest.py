import pytest

from support.coding_agents import Desk


@pytest.fixture
def desk(world, tmp_path, monkeypatch):
    """Every test here has a new, empty home and project folder, and every client's variable points there."""
    desk = Desk(world, tmp_path)
    for name, value in desk.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(desk.project)
    monkeypatch.setattr("sys.executable", desk.python)
    return desk


@pytest.fixture(autouse=True)
def _never_the_real_home(desk):
    pass
