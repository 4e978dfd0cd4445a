"""What vLLM is started with. None of this needs vLLM."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from deployments.backends.vllm import launch
from deployments.backends.vllm.generate import generating_arguments
from deployments.backends.vllm.score import pooling_arguments
from deployments.errors import LoadError
from deployments.protocol.specs import ChatSpec, RerankerSpec, Share
from deployments.scoring.checkpoint import Checkpoint
from deployments.scoring.schedule import BATCH_LIMITS
from deployments.sizing import hardware
from deployments.sizing.backend_descriptor import descriptor_of
from deployments.sizing.model_shape import read_shape
from deployments.sizing.shares import wanted_share
from tests.support import planning, tiny_rerankers
from tests.support.models import cpu_share

GIB = 2**30
GPU = Share("vllm", "cuda", "bfloat16", 4096, 64, kv_tokens=65536, kv_bytes=4 * GIB, num_gpus=1)


def arguments(share, task=None, **settings):
    spec = ChatSpec(source="org/model", **settings)
    return launch.engine_arguments(spec, share, Path("/weights"), task or {})


def test_two_engines_on_one_gpu_each_get_the_cache_that_the_plan_gave_them():
    small = arguments(replace(GPU, num_gpus=0.25, kv_bytes=GIB))
    large = arguments(replace(GPU, num_gpus=0.75))
    assert (small["kv_cache_memory_bytes"], large["kv_cache_memory_bytes"]) == (GIB, 4 * GIB)
    # Whichever starts second finds its part of the GPU free.
    assert (small["gpu_memory_utilization"], large["gpu_memory_utilization"]) == (0.23, 0.69)
    assert small["tensor_parallel_size"] == large["tensor_parallel_size"] == 1


def test_several_gpus_split_the_model_and_the_cache():
    found = arguments(replace(GPU, num_gpus=4))
    assert found["tensor_parallel_size"] == 4
    assert found["kv_cache_memory_bytes"] == GIB
    assert found["gpu_memory_utilization"] == 0.92
    assert found["distributed_executor_backend"] == "mp"


def test_the_spec_and_the_share_reach_vllm():
    found = arguments(GPU, quantization="awq", trust_remote_code=True)
    expected = {"model": "/weights", "dtype": "bfloat16", "max_model_len": 4096}
    assert found.items() >= (expected | {"quantization": "awq", "trust_remote_code": True}).items()


def test_engine_args_win_and_their_tables_are_merged():
    task = {"max_num_seqs": 8, "hf_overrides": {"a": 1, "b": 1}}
    mine = {"max_num_seqs": 2, "enforce_eager": True, "hf_overrides": {"b": 2}}
    found = arguments(GPU, task, engine_args=mine)
    assert found.items() >= (mine | {"hf_overrides": {"a": 1, "b": 2}}).items()


def test_a_cache_for_one_context_has_room_for_vllms_spare_block():
    found = arguments(replace(GPU, kv_tokens=4096, kv_bytes=4096 * 1000))
    assert found["kv_cache_memory_bytes"] == (4096 + 256) * 1000


def test_on_a_cpu_the_cache_and_the_threads_come_from_the_share():
    share = cpu_share("vllm", kv_bytes=GIB // 2, threads=3)
    assert arguments(share)["kv_cache_memory_bytes"] == GIB // 2
    assert "gpu_memory_utilization" not in arguments(share)
    assert launch.environment(share)["OMP_NUM_THREADS"] == "3"
    assert "OMP_NUM_THREADS" not in launch.environment(GPU)
    # Zero would let vLLM take most of the machine.
    assert 0 < arguments(cpu_share("vllm", kv_tokens=0))["kv_cache_memory_bytes"] <= 2**20


@pytest.mark.parametrize("share", [GPU, cpu_share("vllm")])
def test_vllm_is_kept_off_the_network(share):
    variables = launch.environment(share)
    assert (variables["VLLM_NO_USAGE_STATS"], variables["VLLM_HOST_IP"]) == ("1", "127.0.0.1")


def test_a_quantisation_that_vllm_cannot_apply_is_refused():
    with pytest.raises(LoadError, match="int8"):
        arguments(GPU, quantization="int8")


def test_a_missing_vllm_names_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(LoadError, match="`vllm` extra"):
        launch.start({}, GPU)


def test_each_family_of_reranker_gets_its_own_arguments(tmp_path):
    def pooling(save):
        spec = RerankerSpec(source=str(save(tmp_path / save.__name__)))
        return pooling_arguments(Checkpoint.fetch(spec, cpu_share("vllm")), BATCH_LIMITS["cpu"])

    assert "hf_overrides" not in pooling(tiny_rerankers.save_cross_encoder)
    qwen3 = pooling(tiny_rerankers.save_qwen3)
    assert qwen3["runner"] == "pooling"
    assert qwen3["hf_overrides"]["architectures"] == ["Qwen3ForSequenceClassification"]
    assert qwen3["hf_overrides"]["classifier_from_token"] == ["no", "yes"]
    with pytest.raises(LoadError, match="backend: transformers"):
        pooling(tiny_rerankers.save_kalm)


def test_a_head_that_vllm_would_read_otherwise_is_refused(tmp_path):
    folder = tiny_rerankers.save_qwen3(tmp_path, model_type="granite", logits_scaling=4.0)
    spec = RerankerSpec(source=str(folder), family="qwen3")
    with pytest.raises(LoadError, match=r"logits_scaling.*backend: transformers"):
        pooling_arguments(Checkpoint.fetch(spec, cpu_share("vllm")), BATCH_LIMITS["cpu"])


@pytest.mark.parametrize("gpus", [1, 2])
def test_vllm_asks_for_what_it_needs_and_not_for_its_whole_share(monkeypatch, gpus):
    monkeypatch.setattr(hardware, "gpus", lambda: [hardware.Gpu(80 * GIB)] * gpus)
    share = replace(GPU, num_gpus=gpus, memory_bytes=gpus * (20 * GIB + 600 * 2**20))
    assert arguments(share)["gpu_memory_utilization"] == 0.25


def test_vllm_compiles_no_sampler_and_loads_no_vision_tower():
    assert descriptor_of("vllm").environment["VLLM_USE_FLASHINFER_SAMPLER"] == "0"
    assert arguments(GPU)["language_model_only"]


def test_compiled_kernels_outlast_a_private_home(monkeypatch):
    variables = {"HOME": "/private", "XDG_CACHE_HOME": "/lasting", "CUDA_CACHE_PATH": "/chosen"}
    monkeypatch.setattr(os, "environ", variables)
    found = launch.environment(GPU)
    assert (found["TRITON_CACHE_DIR"], found["CUDA_CACHE_PATH"]) == ("/lasting/triton", "/chosen")
    assert not any(value.startswith("/private") for value in found.values())


def test_sleep_mode_is_on_only_for_a_model_that_sleeps_on_a_gpu():
    def sleeps(share, **settings):
        return generating_arguments(ChatSpec(source="a/b", **settings), share)["enable_sleep_mode"]

    assert sleeps(GPU, sleep_after_s=0)
    assert not sleeps(GPU) and not sleeps(cpu_share("vllm"), sleep_after_s=0)


@pytest.mark.parametrize(("kv_heads", "counts"), [(10, [1, 2, 5]), (2, [1, 2, 4, 8])])
def test_gpus_and_kv_heads_must_divide_one_another(tmp_path, kv_heads, counts):
    config = planning.llama(5120, 4, 40, kv_heads, 1024)
    spec = planning.spec(planning.write_model(tmp_path / "model", config))
    vllm, shape = descriptor_of("vllm"), read_shape(spec)
    assert [gpus for gpus in range(1, 9) if vllm.spans_gpus(spec, shape, gpus)] == counts


@pytest.mark.parametrize(("name", "has_kv"), [("135m", True), ("bert", False)])
def test_a_decoder_that_reranks_gets_a_kv_cache(tmp_path, name, has_kv):
    config = planning.CONFIGS[name]
    config = config | {
        "architectures": [f"{config['model_type'].title()}ForSequenceClassification"]
    }
    spec = planning.spec(
        planning.write_model(tmp_path / name, config), "reranker", family="cross_encoder"
    )
    share = wanted_share(spec, read_shape(spec), "vllm", "cuda")
    assert (share.kv_tokens >= share.max_context) == has_kv
