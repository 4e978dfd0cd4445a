from contextlib import ExitStack
from pathlib import Path

import pytest

from serve_app.store.location import NOT_SHARED, Location, claim_fleet_folder, locate


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def folder_of(origin, app_name="fleet", port=8000):
    with ExitStack() as held:
        return claim_fleet_folder(origin, app_name, port, held)


def test_a_config_keeps_its_folder_on_any_port_and_shares_it_with_no_other(tmp_path):
    folder = folder_of("/a/config.yaml")
    assert folder == folder_of("/a/config.yaml", port=8001)
    others = [folder_of("/b/config.yaml"), folder_of("/a/config.yaml", "../other")]
    assert len({folder, *others}) == 3
    assert {each.parent for each in (folder, *others)} == {tmp_path / "fleetserve"}


def test_a_config_that_runs_twice_has_two_folders_whichever_starts_first():
    with ExitStack() as held:
        first, second = (claim_fleet_folder("/a", "fleet", port, held) for port in (1, 2))
    assert first != second
    assert [folder_of("/a", port=port) for port in (2, 1)] == [second, first]


def test_a_deployed_fleet_is_known_by_its_name_and_port():
    fleets = [("a", 1), ("a", 1), ("a", 2), ("b", 1)]
    assert len({locate(None, True, *each).folder for each in fleets}) == 3
    assert locate("~/kept", True, "a", 1).folder == Path.home() / "kept"


def test_several_nodes_have_a_store_only_on_a_server():
    for store in (None, "/mnt/shared"):
        assert locate(store, False, "a", 1) == Location(obstacle=NOT_SHARED)
    assert locate("postgresql://db/a", False, "a", 1) == Location(url="postgresql://db/a")
