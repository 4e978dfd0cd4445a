"""Which model a request means while a deploy is under way."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from ray.exceptions import GetTimeoutError

from deployments.errors import Unavailable, UnknownModel
from deployments.protocol.messages import GenerateRequest
from serve_app.deploying import table as tables
from serve_app.planning.nodes import described_cluster
from serve_app.ray_private import DeploymentState
from serve_app.routing import model_table
from serve_app.routing.health import judge, read_health
from tests.support.stand_in_fleet import StandInHandle, until


@pytest.fixture
async def deploy(shelf, monkeypatch):
    """Deploys chat models with these aliases. Those in `warm` then have a replica."""
    fleets, running = [], set()

    def read_running(_, table):
        states = {name: DeploymentState("HEALTHY", "", (None,)) for name in running}
        return judge(table, states, None)

    async def post_nothing(_):
        pass

    monkeypatch.setattr(tables, "live_cluster", lambda _: described_cluster(0, 0))
    monkeypatch.setattr(model_table, "read_health", read_running)
    monkeypatch.setattr(model_table.Fleet, "_keep_posting", post_nothing)
    monkeypatch.setattr(model_table.Fleet, "post_counts", post_nothing)
    monkeypatch.setattr("ray.serve.get_replica_context", lambda: SimpleNamespace(app_name="fleet"))
    monkeypatch.setattr("serve_app.ray_private.handle_for", lambda _: StandInHandle([]))

    async def deploy(warm, **aliases):
        model = {"kind": "chat", "source": str(shelf["135m"])}
        models = {name: model | {"aliases": names} for name, names in aliases.items()}
        table = tables.next_table({"models": models}, tables.RunningFleet({}))
        running.update(warm)
        if fleets:
            fleets[0].update(table)
        else:
            fleets.append(model_table.Fleet(table, {}))
        await fleets[0].health()
        return fleets[0]

    return deploy


async def test_a_new_model_takes_the_default_and_an_alias_only_once_it_is_warm(deploy):
    def meant():
        return [fleet.permitted(name, ["chat"]) for name in (None, "prod", "135m", "new")]

    fleet = await deploy({"old"}, old=["prod"])
    old = fleet.models["old"]
    await deploy({"old"}, new=["prod"], old=[])
    assert meant() == ["old", "old", "old", "new"] and fleet.models["old"] is old
    await deploy({"new"}, new=["prod"], old=[])
    assert meant() == ["new"] * 4
    await deploy({"new"}, new=[])
    for gone in ("old", "prod"):
        with pytest.raises(UnknownModel):
            fleet.permitted(gone, ["chat"])


async def test_any_reading_that_finds_a_model_failed_ends_the_wait_for_it(deploy, monkeypatch):
    fleet = await deploy(set(), chat=[])
    waiting = asyncio.create_task(fleet.models["chat"].complete([GenerateRequest("x")]))
    await until(fleet.models["chat"].link._handle.router._waiting)
    states = {"chat": DeploymentState("DEPLOY_FAILED", "LoadError: no weights", ())}
    monkeypatch.setattr(model_table, "read_health", lambda _, table: judge(table, states, None))
    await fleet._start_reading()
    with pytest.raises(Unavailable, match="could not be loaded"):
        await waiting
    fleet.models["chat"].link.close()


@pytest.mark.parametrize(
    ("error", "raised", "logged"),
    [(GetTimeoutError, Unavailable, "warning"), (KeyError, KeyError, "error")],
)
async def test_only_a_silent_controller_is_blamed_for_a_failed_reading(
    deploy, monkeypatch, error, raised, logged
):
    fleet, log = await deploy({"chat"}, chat=[]), Mock()
    monkeypatch.setattr(model_table, "read_health", read_health)
    monkeypatch.setattr(model_table, "logger", log)
    monkeypatch.setattr("ray.serve.status", Mock(side_effect=error))
    with pytest.raises(raised):
        await fleet._start_reading()
    assert [name for name, *_ in log.method_calls] == [logged]
    assert fleet.models["chat"].link.replicas == 1
