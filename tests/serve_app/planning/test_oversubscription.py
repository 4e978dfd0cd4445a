"""Fleets that fit only because their sleepers take turns."""

import random

import pytest

from deployments.sizing.shares import PlanError
from serve_app.planning.nodes import Cluster, Node
from serve_app.planning.placement import UNIT, units
from serve_app.planning.planner import make_plan
from tests.support.planning import GIB, spec


def gpus(count, size_gib=24):
    return Cluster((Node(64, 512 * GIB, count, size_gib * GIB),))


@pytest.fixture
def fleet(shelf):
    def fleet(count, model="8b", **settings):
        chat = spec(shelf[model], max_context=4096, device="cuda", **settings)
        return {f"{model}-{number}": chat for number in range(count)}

    return fleet


def test_a_fleet_that_fits_is_planned_as_without_sleep(fleet):
    awake, sleeping = (make_plan(fleet(2, **s), gpus(2)) for s in ({}, {"sleep_after_s": 60}))
    for name, model in sleeping.models.items():
        assert model.claim is None
        assert model.share == awake.models[name].share
        assert model.ram_bytes > awake.models[name].ram_bytes + 14 * GIB  # its pinned weights


def test_four_models_that_each_need_most_of_a_gpu_share_one(fleet):
    with pytest.raises(PlanError, match="short"):
        make_plan(fleet(4), gpus(1))
    for model in make_plan(fleet(4, sleep_after_s=60), gpus(1)).models.values():
        assert model.num_gpus <= 0.25 < 0.6 < model.share.num_gpus
        assert model.share.memory_bytes <= model.share.num_gpus * 24 * GIB
        taken = model.claim.resident["gpu"] + model.claim.releasable["gpu"]
        assert taken == pytest.approx(model.share.num_gpus * UNIT, abs=2)


@pytest.mark.slow
def test_sleepers_whose_processes_alone_fill_the_gpu_are_refused(fleet):
    with pytest.raises(PlanError, match="short"):
        make_plan(fleet(30, sleep_after_s=60), gpus(1))


def test_cpu_models_share_ram_and_keep_their_whole_share(shelf):
    laptop = Cluster((Node(cpus=2, ram_bytes=14 * GIB),))
    chat = spec(shelf["1b"], max_context=2048, max_concurrency=4, sleep_after_s=60)
    alone = make_plan({"m": chat}, laptop).models["m"]
    plan = make_plan({f"m{number}": chat for number in range(6)}, laptop)
    assert 6 * alone.memory_bytes > 14 * GIB
    for model in plan.models.values():
        assert model.share == alone.share
        assert model.claim.capacity == {"ram": 14 * GIB}
        assert 6 * model.claim.resident["ram"] + model.claim.releasable["ram"] <= 14 * GIB


@pytest.mark.parametrize("seed", range(6))
def test_however_ray_fills_a_gpu_its_largest_sleeper_can_wake(fleet, seed):
    rng = random.Random(seed)
    models = fleet(rng.randint(7, 10), sleep_after_s=60) | fleet(rng.randint(1, 3), "1b")
    planned = list(make_plan(models, gpus(3, rng.choice([32, 40]))).models.values())
    for _ in range(200):
        here, reserved = [], 0
        for model in rng.choices(planned, k=40):
            if reserved + units(model.num_gpus) <= UNIT:
                here, reserved = [*here, model.claim], reserved + units(model.num_gpus)
        largest = max(claim.releasable.get("gpu", 0) for claim in here)
        assert sum(claim.resident["gpu"] for claim in here) + largest <= UNIT
