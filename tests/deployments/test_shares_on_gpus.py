"""What `auto` means on a GPU, and what the plan says of it."""

from dataclasses import replace

import pytest

from deployments.shares import choose_backend, expected_info, share_notes, wanted_share
from deployments.sizing.backend_descriptor import Runtimes
from deployments.sizing.memory_estimate import estimate
from deployments.sizing.model_shape import from_config
from tests.support.planning import CONFIGS, GIB, spec

T4, A100 = (7, 5), (8, 0)
LONGROPE = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096}
SHAPES = {
    "8b": CONFIGS["8b"],
    "70b": CONFIGS["70b"],
    "gemma": CONFIGS["1b"] | {"model_type": "gemma3_text"},
    "alibi": CONFIGS["1b"] | {"model_type": "bloom"},
    "own-state": CONFIGS["1b"] | {"model_type": "recurrent_gemma", "block_types": ["recurrent"]},
    "longrope": CONFIGS["1b"] | {"model_type": "phi3"} | LONGROPE,
    "fp8": CONFIGS["8b"] | {"quantization_config": {"quant_method": "fp8"}},
    "mxfp4": CONFIGS["8b"] | {"quantization_config": {"quant_method": "mxfp4"}},
}


def shape(name):
    return from_config(SHAPES[name])


@pytest.mark.parametrize(
    ("name", "settings", "backend"),
    [
        ("8b", {}, "transformers"),
        ("8b", {"gpu_fraction": 2}, "vllm"),
        ("70b", {}, "vllm"),
        ("70b", {"quantization": "int4"}, "transformers"),
        ("alibi", {}, "vllm"),
        ("longrope", {}, "vllm"),
        ("longrope", {"max_context": 4096}, "transformers"),
        ("fp8", {}, "vllm"),
        ("mxfp4", {}, "vllm"),
    ],
)
def test_auto_takes_vllm_for_what_the_engine_runs_badly(name, settings, backend):
    chat = spec("org/model", **settings)
    assert choose_backend(chat, shape(name), "cuda", Runtimes(), 80 * GIB) == backend
    without = Runtimes(on_gpu=Runtimes().on_gpu - {"vllm"})
    assert choose_backend(chat, shape(name), "cuda", without, 80 * GIB) == "transformers"
    on_cpu = Runtimes(on_cpu=Runtimes().on_gpu)
    assert choose_backend(chat, shape(name), "cpu", on_cpu) == "transformers"


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "gpu", "expected"),
    [("8b", T4, "float16"), ("gemma", T4, "float32"), ("8b", A100, "bfloat16")],
)
def test_bfloat16_is_replaced_on_an_old_gpu_with_a_note(dtype, name, gpu, expected):
    chat = spec("org/model", dtype=dtype)
    share = wanted_share(chat, shape(name), "transformers", "cuda", gpu)
    notes = share_notes(chat, shape(name), share)
    assert share.dtype == expected
    assert [expected in note for note in notes] == [True] * (gpu == T4)


def test_an_expanded_checkpoint_is_sized_as_floats():
    chat = spec("org/model")

    def weights_bytes(name, backend):
        share = wanted_share(chat, shape(name), backend, "cuda")
        return estimate(chat, shape(name), share).weights_bytes

    assert weights_bytes("fp8", "transformers") == weights_bytes("8b", "transformers")
    assert weights_bytes("fp8", "vllm") < 0.6 * weights_bytes("8b", "vllm")
    share = wanted_share(chat, shape("fp8"), "transformers", "cuda")
    assert "expands its fp8 weights" in share_notes(chat, shape("fp8"), share)[0]


def test_more_kv_on_a_gpu_costs_no_more_working_memory():
    chat = spec("org/model", max_context=8192)
    share = wanted_share(chat, shape("8b"), "transformers", "cuda")
    small, large = (
        estimate(chat, shape("8b"), replace(share, kv_tokens=n)) for n in (2**15, 2**19)
    )
    assert small.working_bytes == large.working_bytes


@pytest.mark.parametrize(
    ("name", "settings", "batches", "kernels"),
    [
        ("8b", {}, True, "triton"),
        ("8b", {"kernels": "plain"}, True, "plain"),
        ("8b", {"gpu_fraction": 2}, True, "plain"),
        ("alibi", {}, False, "plain"),
        ("own-state", {}, False, "plain"),
    ],
)
def test_the_plan_says_what_batches_and_on_which_kernels(name, settings, batches, kernels):
    chat = spec("org/model", **settings)
    info = expected_info(chat, shape(name), wanted_share(chat, shape(name), "transformers", "cuda"))
    assert (info.batches, info.kernels) == (batches, kernels)
    assert (info.batches_reason is None, info.kernels_reason is None) == (
        batches,
        kernels != "plain",
    )
