import pytest
from ray.exceptions import GetTimeoutError, RayActorError
from ray.serve.config import HTTPOptions

from deployments.errors import Unavailable
from serve_app import graph, ray_private
from serve_app.access.hosts import is_loopback
from serve_app.deploying.table import RunningFleet

RUNNING = RunningFleet({}, table="the running fleet's")


class Planned(Exception):
    """Ends a build, with the fleet that it took to be running."""


@pytest.fixture(autouse=True)
def no_trial_of_versions(monkeypatch):
    """The trial needs a running Ray."""
    monkeypatch.setattr(ray_private, "pin_version", lambda *_: None)


def build_after(errors, monkeypatch):
    def find_running(_):
        if errors:
            raise errors.pop()
        return RUNNING

    def next_table(_, running):
        raise Planned(running)

    monkeypatch.setattr(graph, "find_running", find_running)
    monkeypatch.setattr(graph, "next_table", next_table)
    with pytest.raises(Planned) as planned:
        graph.build({})
    return planned.value.args[0]


def test_a_controller_that_is_slow_or_restarting_is_asked_again(monkeypatch):
    assert build_after([GetTimeoutError(), RayActorError()], monkeypatch) is RUNNING


def test_a_controller_that_never_answers_changes_nothing(monkeypatch):
    with pytest.raises(Unavailable, match="nothing was changed"):
        build_after([GetTimeoutError()] * 10, monkeypatch)


def test_an_unknown_ray_still_gets_a_fleet_that_is_not_taken_to_be_on_loopback(monkeypatch):
    monkeypatch.delattr(ray_private, "pin_version")
    monkeypatch.setattr(ray_private, "http_options", lambda: HTTPOptions(host="0.0.0.0"))
    assert build_after([], monkeypatch) == RunningFleet({}, host="0.0.0.0")
    monkeypatch.delattr(ray_private, "http_options")
    assert not is_loopback(build_after([], monkeypatch).host)
