import pytest
from pydantic_core import SchemaValidator
from ray.exceptions import GetTimeoutError, RayActorError
from ray.serve.config import HTTPOptions
from ray.serve.exceptions import RayServeException
from ray.serve.request_router import RequestRouter

from deployments.errors import FleetError, Unavailable
from serve_app import graph, ray_private
from serve_app.access.hosts import is_loopback
from serve_app.deploying.table import RunningFleet
from serve_app.http import body

RUNNING = RunningFleet({}, table="the running fleet's")


class Planned(Exception):
    """Ends a build, with the fleet that it took to be running."""


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setattr(ray_private, "pin_version", lambda *_: None)
    monkeypatch.setattr(ray_private, "http_options", lambda: HTTPOptions(host="0.0.0.0"))


def build_after(errors, monkeypatch):
    def find_running(*_):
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
    assert build_after([], monkeypatch) == RunningFleet({}, host="0.0.0.0")
    monkeypatch.delattr(ray_private, "http_options")
    assert not is_loopback(build_after([], monkeypatch).host)


def test_before_serve_has_started_the_fleet_is_new_and_on_loopback(monkeypatch):
    def no_controller():
        raise RayServeException

    monkeypatch.setattr(ray_private, "http_options", no_controller)
    assert build_after([], monkeypatch) == RunningFleet({})


@pytest.mark.parametrize("hook", [None, lambda self, replicas: None], ids=["gone", "changed"])
def test_a_ray_that_would_bypass_our_router_is_refused(monkeypatch, hook):
    monkeypatch.setattr(RequestRouter, "_fulfill_next_pending_request", hook)
    with pytest.raises(FleetError, match=r"no RequestRouter\._fulfill_next_pending_request"):
        graph.build({})


@pytest.mark.parametrize(
    "validator",
    [lambda schema: None, lambda schema, _use_prebuilt: SchemaValidator(schema)],
    ids=["option gone", "option ignored"],
)
def test_a_pydantic_that_would_report_every_bad_item_is_refused(monkeypatch, validator):
    monkeypatch.setattr(body, "SchemaValidator", validator)
    with pytest.raises(FleetError, match="first bad item"):
        graph.build({})
