"""The plan books a vision tower, and leaves it out before anything else has to give."""

import json
from pathlib import Path

import pytest

import deployments
from deployments.sizing.backend_descriptor import Runtimes
from deployments.sizing.memory_estimate import estimate
from deployments.sizing.model_shape import read_shape
from serve_app.planning.nodes import Cluster, Node, described_cluster
from serve_app.planning.planner import make_plan
from tests.support.planning import CONFIGS, GIB, spec, write_model

TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
TOWER |= {"image_size": 384, "patch_size": 14}
CONFIG = {"model_type": "idefics3", "image_token_id": 9, "scale_factor": 3, "vision_config": TOWER}


def machine(ram_bytes):
    return Cluster((Node(cpus=2, ram_bytes=ram_bytes),), Runtimes(on_gpu=frozenset()))


def write_seeing(folder, **changes):
    write_model(folder, CONFIG | {"text_config": CONFIGS["1b"]} | changes)
    settings = {"size": {"longest_edge": 1536}, "max_image_size": {"longest_edge": 384}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture
def seeing(tmp_path):
    return write_seeing(tmp_path / "seeing")


def plan_one(source, cluster, **settings):
    return make_plan({"m": spec(source, **settings)}, cluster).models["m"]


def test_a_tower_is_booked_unless_vision_is_off(seeing):
    on, off = (plan_one(seeing, machine(64 * GIB), vision=each) for each in (True, False))
    assert (on.vision, on.notes, off.vision) == (True, (), False)
    assert off.notes == ("it is served as text only, because its config sets `vision: false`",)
    shape = read_shape(spec(seeing))
    with_it, without = (estimate(spec(seeing, vision=v), shape, on.share) for v in (True, False))
    assert with_it.weights_bytes - without.weights_bytes == pytest.approx(4 * 433e6, rel=0.01)
    assert with_it.working_bytes > without.working_bytes
    assert on.memory_bytes - off.memory_bytes == with_it.total_bytes - without.total_bytes


@pytest.mark.parametrize("limit", ["ram", "memory", "gpu", "gpu_fraction"])
def test_a_model_that_just_fits_as_text_gets_the_same_as_without_a_tower(seeing, limit):
    settings = {"max_context": 4096, "max_concurrency": 1}
    roomy = described_cluster(1, 80 * GIB) if "gpu" in limit else machine(64 * GIB)
    share = plan_one(seeing, roomy, vision=False, **settings).share
    tight = int(share.memory_bytes * 1.1)
    cluster = {"ram": machine(tight), "gpu": described_cluster(2, tight)}.get(limit, roomy)
    settings |= {"memory": {"memory": tight}, "gpu_fraction": {limit: tight / 80 / GIB}}.get(
        limit, {}
    )
    on, off = (plan_one(seeing, cluster, vision=each, **settings) for each in (True, False))
    assert "too little memory for its vision tower" in on.notes[0]
    assert (on.vision, on.memory_bytes, on.num_gpus) == (False, off.memory_bytes, off.num_gpus)
    assert (on.share.kv_tokens, on.share.device) == (off.share.kv_tokens, off.share.device)


def test_the_lower_priority_loses_its_tower(seeing):
    settings = {"max_context": 4096, "max_concurrency": 1}
    both = (plan_one(seeing, machine(64 * GIB), vision=v, **settings) for v in (True, False))
    cluster = machine(sum(each.memory_bytes for each in both) + GIB // 4)
    models = {"high": spec(seeing, priority=1, **settings), "low": spec(seeing, **settings)}
    assert [each.vision for each in make_plan(models, cluster).models.values()] == [True, False]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "llava"}, "no description of the vision tower of llava"),
        ({"vision_config": TOWER | {"hidden_act": "quick_gelu"}}, "hidden_act is quick_gelu"),
        ({"text_config": CONFIGS["1b"] | {"model_type": "olmo2"}}, "transformers' modules"),
    ],
)
def test_a_tower_that_cannot_run_is_noted(tmp_path, changes, reason):
    planned = plan_one(write_seeing(tmp_path / "model", **changes), machine(64 * GIB))
    assert planned.vision is False
    assert reason in planned.notes[0]


def test_a_gguf_files_mmproj_is_noted(tmp_path):
    (tmp_path / "model.gguf").symlink_to(Path(deployments.__file__).parent / "bundled/sumobot.gguf")
    assert not plan_one(tmp_path, machine(64 * GIB)).vision_reason
    (tmp_path / "mmproj-f16.gguf").touch()
    assert "text only" in plan_one(tmp_path, machine(64 * GIB)).notes[0]
