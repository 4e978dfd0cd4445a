import json
import subprocess
import sys

import pytest
from pydantic import ValidationError
from ray.serve.config import AutoscalingConfig
from rich.console import Console

from deployments.errors import LoadError
from deployments.sizing import hardware
from deployments.sizing.backend_descriptor import Runtimes
from deployments.sizing.shares import PlanError
from serve_app.cli.options import DEFAULT_CONFIG
from serve_app.cli.plan_view import render_plan
from serve_app.config import fleet_application, parse_args, read_document
from serve_app.planning import model_needs, nodes
from serve_app.planning.nodes import Cluster, ClusterSpec, Node, declared_cluster, described_cluster
from serve_app.planning.plan import Plan
from serve_app.planning.planner import make_plan
from tests.support.nvml import H100, T4, install_driver
from tests.support.planning import GIB, live, spec

LAPTOP = Cluster((Node(cpus=2, ram_bytes=14 * GIB),), Runtimes(on_gpu=frozenset()))
L4 = described_cluster(1, 24 * GIB)


@pytest.fixture
def fleet(shelf):
    return {
        "chat": spec(shelf["135m"]),
        "reranker": spec(shelf["bert"], "reranker"),
        "action": spec(shelf["135m"], "action"),
        "gpt": spec(shelf["gpt2"], "gpt"),
    }


def plan_one(source, cluster, kind="chat", **settings):
    return make_plan({"m": spec(source, kind, **settings)}, cluster).models["m"]


def test_four_models_and_the_ingress_share_two_cores(fleet):
    plan = make_plan(fleet, LAPTOP)
    models = plan.models.values()
    assert [model.backend for model in models] == [
        "transformers",
        "transformers",
        "llama_cpp",
        "native",
    ]
    assert sum(d.num_cpus * d.max_replicas for d in [*models, plan.ingress]) <= 2
    assert {(m.num_gpus, m.max_replicas, m.share.threads, m.share.dtype) for m in models} == {
        (0, 1, None, "float32")
    }
    assert plan.models["action"].share.max_context == 512


def test_many_models_still_schedule_on_two_cores(shelf):
    cluster = Cluster((Node(cpus=2, ram_bytes=64 * GIB),))
    plan = make_plan({f"m{i}": spec(shelf["135m"]) for i in range(20)}, cluster)
    assert 0 < sum(model.num_cpus for model in plan.models.values()) + plan.ingress.num_cpus <= 2


def test_a_large_machine_gives_each_replica_its_own_cores(fleet):
    chat = make_plan(fleet, Cluster((Node(64, 256 * GIB),))).models["chat"]
    assert chat.share.threads == chat.num_cpus == 8
    assert chat.max_replicas == 4


def test_explicit_cpus_bound_the_threads_and_must_fit(shelf):
    assert plan_one(shelf["135m"], LAPTOP, cpus=1).share.threads == 1
    with pytest.raises(PlanError, match=r"reserves 3 CPUs \(m 1 × 3\), 1 more"):
        plan_one(shelf["135m"], LAPTOP, cpus=3)


def test_a_maximum_is_kept_if_it_fits_and_lowered_openly_if_not(shelf):
    assert plan_one(shelf["135m"], LAPTOP, replicas={"max": 3}).max_replicas == 3
    model = plan_one(shelf["135m"], LAPTOP, replicas={"max": 50})
    assert 14 * GIB - model.memory_bytes < model.max_replicas * model.memory_bytes <= 14 * GIB
    assert "replicas.max is lowered from 50" in model.notes[0]


def test_a_model_too_large_for_ram_is_refused(shelf):
    with pytest.raises(PlanError, match=r"of RAM .* GiB short"):
        plan_one(shelf["8b"], LAPTOP)


def test_a_fleet_shares_one_gpu(fleet):
    plan = make_plan(fleet, L4)
    assert plan.models["reranker"].backend == "vllm"
    assert plan.models["chat"].share.dtype == "bfloat16"
    assert sum(model.num_gpus for model in plan.models.values()) < 1
    for model in plan.models.values():
        assert 0.75 < model.memory_bytes / (model.num_gpus * 24 * GIB) <= 0.92
        assert model.max_replicas > 1


def test_only_an_open_context_is_lowered_to_fit(shelf):
    model = plan_one(shelf["8b"], L4)
    assert 16384 < model.share.max_context == model.share.kv_tokens < 131072
    assert model.notes == (
        f"max_context is lowered from 131072 to {model.share.max_context} to fit",
    )
    with pytest.raises(PlanError, match=r"m: a replica needs .* GiB short"):
        plan_one(shelf["8b"], L4, max_context=131072)
    assert plan_one(shelf["8b"], described_cluster(1, 80 * GIB)).share.max_context == 131072


def test_a_fleet_that_cannot_fit_is_refused_with_the_shortfall(shelf):
    with pytest.raises(
        PlanError, match=r"needs 1\.\d+ GPUs .* has 1: 0\.\d+ short \(\d+\.\d GiB\)"
    ):
        plan_one(shelf["8b"], L4, replicas={"min": 2})


def test_models_at_zero_need_room_only_one_at_a_time(shelf):
    asleep = spec(shelf["8b"], replicas={"min": 0})
    assert len(make_plan({"a": asleep, "b": asleep}, L4).models) == 2
    with pytest.raises(PlanError, match="short"):
        make_plan({"a": asleep, "b": spec(shelf["8b"])}, L4)


@pytest.mark.parametrize("size_gib", [4, 6, 8, 24, 80])
def test_the_default_fleet_plans_on_any_gpu(size_gib):
    models = parse_args(fleet_application(read_document(DEFAULT_CONFIG))["args"]).models
    plan = make_plan(models, described_cluster(1, size_gib * GIB))
    assert (list(plan.models), plan.failed) == (list(models), {})
    assert plan.models["chat"].share.device == "cuda"
    assert sum(model.num_gpus for model in plan.models.values()) <= 1
    moved = [model for model in plan.models.values() if not model.num_gpus]
    assert all("the GPUs cannot hold the whole fleet" in model.notes[-1] for model in moved)
    assert bool(moved) if size_gib == 4 else size_gib < 24 or not moved


def test_a_model_that_names_the_gpu_or_outranks_the_rest_keeps_it(shelf):
    small = described_cluster(1, 5 * GIB)
    for insists in ({"device": "cuda"}, {"priority": 1}):
        plan = make_plan({"a": spec(shelf["135m"], **insists), "b": spec(shelf["1b"])}, small)
        assert [model.share.device for model in plan.models.values()] == ["cuda", "cpu"]


def test_kv_gets_the_room_that_nobody_else_can_use(shelf):
    h100 = described_cluster(1, 80 * GIB)
    lone = plan_one(shelf["8b"], h100)
    assert lone.num_gpus == 0.87 and lone.share.kv_tokens > 300_000
    assert plan_one(shelf["8b"], described_cluster(4, 80 * GIB)).num_gpus == 1
    pair = plan_one(shelf["8b"], h100, max_context=32768, replicas={"max": 2})
    assert (pair.num_gpus, pair.max_replicas) == (0.5, 2)
    short = plan_one(shelf["8b"], h100, max_context=1024)
    assert short.num_gpus < 0.5 and short.share.kv_tokens >= 1024 * 64
    models = {"big": spec(shelf["8b"]), "small": spec(shelf["1b"], replicas={"max": 3})}
    assert make_plan(models, h100).models["small"].max_replicas == 3


def test_the_nodes_gpus_decide_the_dtype_and_whether_auto_takes_them(shelf, monkeypatch):
    def cluster(*gpus, visible=None):
        install_driver(monkeypatch, list(gpus), visible)
        facts, _ = nodes._describe_gpus()
        return Cluster((Node(8, 64 * GIB, 1, **facts),))

    monkeypatch.setattr(hardware, "torch_cuda_version", lambda: (13, 0))
    assert plan_one(shelf["135m"], cluster(T4), dtype="bfloat16").share.dtype == "float16"
    assert plan_one(shelf["135m"], cluster(T4, H100, visible="1")).share.dtype == "bfloat16"
    old = cluster(H100 | {"driver": "535.10"})
    model = plan_one(shelf["135m"], old)
    assert model.share.device == "cpu" and "Upgrade the driver" in model.notes[-1]
    with pytest.raises(PlanError, match="Upgrade the driver"):
        plan_one(shelf["135m"], old, device="cuda")
    group = {"cpus": 4, "memory": "16GiB", "gpus": 1, "gpu_memory": "15GiB"}
    declared = declared_cluster(ClusterSpec(nodes=[group | {"compute_capability": 7.5}]))
    assert plan_one(shelf["135m"], declared).share.dtype == "float16"


def test_memory_replaces_the_estimate(shelf):
    model = plan_one(shelf["135m"], L4, memory="11GiB")
    assert (model.memory_bytes, model.num_gpus) == (11 * GIB, 0.5)


def test_a_fraction_too_small_for_the_model_is_refused(shelf):
    with pytest.raises(PlanError, match=r"gpu_fraction 0\.25 gives 5\.5 GiB"):
        plan_one(shelf["8b"], L4, gpu_fraction=0.25)


@pytest.mark.parametrize("backend", ["vllm", "transformers"])
def test_a_large_model_takes_whole_gpus(shelf, backend):
    model = plan_one(shelf["70b"], described_cluster(8, 44 * GIB), backend=backend)
    assert (model.num_gpus, model.share.num_gpus, model.max_replicas) == (4, 4, 2)


def test_tensor_parallelism_divides_the_heads(shelf):
    cluster = described_cluster(8, 60 * GIB)
    assert plan_one(shelf["70b"], cluster, backend="transformers").num_gpus == 3
    assert plan_one(shelf["70b"], cluster, backend="vllm").num_gpus == 4


def test_whole_gpus_must_be_on_one_node(shelf):
    with pytest.raises(PlanError, match=r"one node can give it 73\.6 GiB"):
        plan_one(shelf["70b"], live((1, 80), (1, 80), (1, 80)))


def test_mixed_gpu_sizes_get_their_own_models(shelf):
    models = {
        "big": spec(shelf["70b"]),
        "small": spec(shelf["1b"]),
        "cpu": spec(shelf["135m"], device="cpu"),
    }
    plan = make_plan(models, live((2, 80), (1, 24), (0, 0)))
    options = {name: model.actor_options() for name, model in plan.models.items()}
    assert options["big"]["label_selector"] == {"ray.io/node-id": "!in(n1)"}
    assert options["small"]["label_selector"] == {"ray.io/node-id": "!in(n0)"}
    assert options["cpu"]["num_gpus"] == 0
    assert options["cpu"]["memory"] == plan.models["cpu"].memory_bytes


def test_small_models_are_kept_off_the_node_that_a_large_one_needs(fleet, shelf):
    plan = make_plan(fleet | {"big": spec(shelf["8b"])}, live((1, 24), (1, 24)))
    assert plan.models["big"].label_selector == {"ray.io/node-id": "!in(n1)"}
    assert plan.models["gpt"].label_selector == {"ray.io/node-id": "!in(n0)"}


def test_declared_groups_are_told_apart_by_their_labels(shelf):
    def cluster(*labels):
        groups = [
            {
                "count": 2,
                "cpus": 16,
                "memory": "64GiB",
                "gpus": 2,
                "gpu_memory": size,
                "labels": each,
            }
            for size, each in zip(("24GiB", "80GiB"), labels, strict=True)
        ]
        return declared_cluster(ClusterSpec(nodes=groups))

    model = plan_one(shelf["70b"], cluster({"gpu": "l4"}, {"gpu": "h100"}))
    assert (model.label_selector, model.max_replicas) == ({"gpu": "in(h100)"}, 2)
    with pytest.raises(PlanError, match="labels"):
        plan_one(shelf["70b"], cluster({}, {}))
    with pytest.raises(ValidationError, match="both gpus and gpu_memory"):
        ClusterSpec(nodes=[{"cpus": 4, "memory": "8GiB", "gpus": 1}])


def test_eighty_replicas_of_018_fit_five_to_a_gpu_and_one_more_is_refused(shelf):
    cluster = live((8, 80), (8, 80))
    model = plan_one(shelf["135m"], cluster, gpu_fraction=0.18, replicas={"min": 80})
    assert (model.num_gpus, model.min_replicas, model.max_replicas) == (0.18, 80, 80)
    with pytest.raises(PlanError, match=r"14\.6 of 16 GPUs, but none can straddle"):
        plan_one(shelf["135m"], cluster, gpu_fraction=0.18, replicas={"min": 81})


def test_a_cpu_model_can_reserve_a_logical_gpu(shelf):
    model = plan_one(shelf["135m"], live((1, 0), (1, 0)), device="cpu", gpu_fraction=0.5)
    assert (model.share.device, model.num_gpus, model.max_replicas) == ("cpu", 0.5, 4)


def test_auto_leaves_the_gpu_alone_if_the_runtime_cannot_use_it(fleet):
    plan = make_plan(fleet, Cluster(L4.nodes, Runtimes(frozenset({"transformers", "native"}))))
    action, reranker = plan.models["action"], plan.models["reranker"]
    assert (action.num_gpus, action.notes) == (
        0,
        ("runs on the CPU, because llama_cpp is a CPU build",),
    )
    assert (reranker.backend, reranker.share.device) == ("transformers", "cuda")


@pytest.mark.parametrize(
    ("settings", "cluster", "message"),
    [
        ({"device": "cuda"}, LAPTOP, "no node has an NVIDIA GPU"),
        ({"gpu_fraction": 0.5}, LAPTOP, "no node has more than 0 GPUs"),
        ({"device": "cuda", "gpu_fraction": 0}, L4, "cannot be 0"),
        ({"gpu_fraction": 1.5}, L4, "whole number"),
        ({"gpu_fraction": 2, "backend": "vllm"}, live((2, 24)), "9 attention heads"),
        (
            {"quantization": "q8_0", "fallback": ["transformers"]},
            LAPTOP,
            r"\(fallback\): .* no q8_0",
        ),
    ],
)
def test_refusals_name_the_model(shelf, settings, cluster, message):
    with pytest.raises(PlanError, match=f"^m.*{message}"):
        plan_one(shelf["135m"], cluster, **settings)


def test_a_fallback_runs_within_the_same_share(shelf):
    model = plan_one(shelf["1b"], L4, backend="vllm", fallback=["transformers"])
    (fallback,) = model.fallback_shares
    assert (fallback.backend, fallback.num_gpus) == ("transformers", model.num_gpus)
    assert fallback.memory_bytes <= model.num_gpus * 24 * GIB


def test_vllm_engines_on_one_gpu_each_have_their_own_kv_budget(shelf):
    engine = spec(shelf["1b"], backend="vllm", gpu_fraction=0.5)
    for model in make_plan({"a": engine, "b": engine}, L4).models.values():
        assert model.share.kv_bytes == model.share.kv_tokens * 2 * 16 * 8 * 64 * 2
        assert model.share.kv_bytes < model.memory_bytes <= 12 * GIB


def test_a_missing_model_does_not_stop_the_others(fleet, tmp_path):
    plan = make_plan(fleet | {"lost": spec(tmp_path / "nowhere")}, LAPTOP)
    assert list(plan.models) == list(fleet)
    assert "nowhere does not exist" in plan.failed["lost"]


def test_only_transient_errors_are_retried(shelf, monkeypatch):
    errors, read = [LoadError("gone"), LoadError("timeout", transient=True)], model_needs.read_shape

    def flaky(model):
        if errors:
            raise errors.pop()
        return read(model)

    monkeypatch.setattr(model_needs, "read_shape", flaky)
    assert make_plan({"m": spec(shelf["135m"], load_retry_delay_s=0)}, LAPTOP).failed == {
        "m": "gone"
    }


@pytest.mark.filterwarnings("ignore:The `metrics_interval_s`")
def test_the_plan_survives_json_and_suits_serve(fleet):
    plan = make_plan(fleet, L4)
    public = json.loads(plan.model_dump_json())
    keys = {
        "kind",
        "backend",
        "num_gpus",
        "num_cpus",
        "memory_bytes",
        "min_replicas",
        "max_replicas",
    }
    assert keys <= set(public["models"]["chat"])
    assert Plan.model_validate(public) == plan
    config = AutoscalingConfig(**plan.models["chat"].autoscaling_config())
    assert config.target_ongoing_requests < plan.models["chat"].share.max_concurrency


def test_the_picture_shows_each_gpus_shares(shelf, tmp_path):
    models = {
        "half": spec(shelf["135m"], gpu_fraction=0.5, replicas={"min": 3}),
        "quarter": spec(shelf["135m"], gpu_fraction=0.25),
        "lost": spec(tmp_path / "[red]"),
    }
    console = Console(width=80, record=True)
    console.print(render_plan(make_plan(models, described_cluster(4, 24 * GIB))))
    text = console.export_text()
    full, mixed, empty = (line for line in text.splitlines() if line.startswith("GPU "))
    assert (full.count("|half"), full.split()[-2]) == (2, "0%")
    assert ("|half" in mixed, "|quarter" in mixed, mixed.split()[-2]) == (True, True, "25%")
    assert empty.startswith("GPU 2-3")
    assert "lost cannot load" in text


def test_planning_imports_no_runtime():
    runtimes = "{'torch', 'transformers', 'vllm', 'llama_cpp', 'onnxruntime', 'ray'}"
    modules = "serve_app.planning.planner, serve_app.cli.plan_view"
    code = f"import sys, {modules}; print({runtimes} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
