"""What `auto` means on a GPU, and what the plan says of it."""

from dataclasses import replace

import pytest

from deployments.errors import LoadError
from deployments.sizing import shares
from deployments.sizing.backend_descriptor import Runtimes
from deployments.sizing.memory_estimate import estimate
from deployments.sizing.model_shape import from_config
from deployments.sizing.sentence_shape import SentenceShape
from deployments.sizing.shares import (
    choose_backend,
    expected_info,
    explain_backend,
    fit_to_own_gpus,
    share_notes,
    wanted_share,
)
from tests.support import nvml
from tests.support.planning import CONFIGS, GIB, spec

T4, A100 = (7, 5), (8, 0)
LONGROPE = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096}
FACTORS = {"type": "longrope", "short_factor": [1.0] * 32, "long_factor": [4.0] * 32}
SHAPES = {
    "8b": CONFIGS["8b"],
    "70b": CONFIGS["70b"],
    "gemma": CONFIGS["1b"] | {"model_type": "gemma3_text", "head_dim": 64},
    "alibi": CONFIGS["1b"] | {"model_type": "bloom"},
    "own-state": CONFIGS["1b"] | {"model_type": "recurrent_gemma", "block_types": ["recurrent"]},
    "longrope": CONFIGS["1b"] | {"model_type": "phi3"} | LONGROPE,
    "phi3-long": CONFIGS["1b"] | {"model_type": "phi3"} | LONGROPE | {"rope_scaling": FACTORS},
    "fp8": CONFIGS["8b"] | {"quantization_config": {"quant_method": "fp8"}},
    "mxfp4": CONFIGS["8b"] | {"quantization_config": {"quant_method": "mxfp4"}},
    "experts": CONFIGS["1b"] | {"model_type": "qwen3_moe", "num_experts": 8},
    "hybrid": CONFIGS["1b"] | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"] * 8},
    "dynamic-rope": CONFIGS["1b"] | {"rope_parameters": {"rope_type": "dynamic"}},
    "undescribed": CONFIGS["1b"] | {"model_type": "olmo2"},
    "gemma3n": CONFIGS["1b"] | {"model_type": "gemma3n_text"},
}


def shape(name):
    return from_config(SHAPES[name])


@pytest.mark.parametrize(
    ("name", "settings", "fault"),
    [
        ("8b", {}, None),
        ("8b", {"adapters": {"sql": "org/sql"}}, None),
        ("undescribed", {}, "no fused kernels"),
        ("8b", {"gpu_fraction": 2}, "GPUs take turns"),
        ("70b", {}, "several GPUs"),
        ("70b", {"quantization": "int4"}, None),
        ("alibi", {}, "one sequence at a time"),
        ("longrope", {}, None),  # vLLM would give short prompts the long factors
        ("longrope", {"max_context": 4096}, "no CUDA graphs"),
        ("dynamic-rope", {}, "no CUDA graphs"),
        ("gemma3n", {}, "no CUDA graphs"),
        ("hybrid", {}, "recurrent layers"),
        ("hybrid", {"kernels": "plain"}, None),
        ("experts", {}, "experts"),
        ("experts", {"quantization": "int8"}, None),
        ("experts", {"backend": "transformers"}, None),
        ("fp8", {}, "expanded"),
        ("mxfp4", {}, "expanded"),
    ],
)
def test_auto_takes_vllm_for_what_the_engine_runs_badly(name, settings, fault):
    chat, without = spec("org/model", **settings), Runtimes(on_gpu=Runtimes().on_gpu - {"vllm"})
    backend, note = explain_backend(chat, shape(name), "cuda", Runtimes(), 80 * GIB)
    usual, advice = explain_backend(chat, shape(name), "cuda", without, 80 * GIB)
    assert (backend, usual) == ("vllm" if fault else "transformers", "transformers")
    if fault:
        assert fault in note.partition("it runs on vllm, because on transformers")[2]
        assert fault in advice.partition("installing vllm")[2]
    else:
        assert note is advice is None
    on_cpu = Runtimes(on_cpu=Runtimes().on_gpu)
    assert choose_backend(chat, shape(name), "cpu", on_cpu) == "transformers"


@pytest.mark.parametrize(("gpu", "expected"), [(T4, "vllm"), (A100, "transformers")])
def test_auto_takes_vllm_on_a_gpu_that_is_too_old_for_triton(gpu, expected):
    backend, note = explain_backend(spec("org/model"), shape("8b"), "cuda", Runtimes(), 0, gpu)
    assert (backend, "too old" in (note or "")) == (expected, gpu == T4)


@pytest.mark.parametrize(
    ("name", "settings", "layers", "kernels"),
    [
        ("8b", {}, "torch", "triton"),
        ("8b", {"kernels": "plain"}, "transformers", "plain"),
        ("experts", {}, "transformers", "plain"),
        ("hybrid", {}, "transformers", "plain"),
        ("undescribed", {}, "transformers", "plain"),
    ],
)
def test_the_plan_says_where_an_embedder_runs(name, settings, layers, kernels):
    model = spec("org/model", kind="embedding", **settings)
    headless = replace(shape(name), sentence=SentenceShape(("Transformer", "Pooling")))
    info = expected_info(model, headless, wanted_share(model, headless, "transformers", "cuda"))
    assert (info.execution["layers"], info.kernels) == (layers, kernels)
    assert (info.kernels_reason is None) == (kernels == "triton")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_described_generator_holds_its_tied_head_once(device):
    tied = from_config(CONFIGS["1b"] | {"tie_word_embeddings": True, "dtype": "float32"})
    chat = spec("org/model", dtype="float32")
    share = wanted_share(chat, tied, "transformers", device)
    assert estimate(chat, tied, share).weights_bytes == 4 * tied.parameters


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


@pytest.mark.parametrize(
    ("model_type", "kind", "gpu", "expected"),
    [
        ("llama", "chat", A100, "bfloat16"),
        ("llama", "chat", T4, "float16"),
        ("gemma3_text", "chat", T4, "float32"),
        ("gpt2", "chat", A100, "float16"),
        ("bert", "embedding", A100, "float16"),
    ],
)
def test_a_float32_checkpoint_runs_in_16_bits(model_type, kind, gpu, expected):
    model = replace(shape("gemma"), model_type=model_type, dtype="float32")
    model = replace(model, architecture="BertModel") if kind == "embedding" else model
    auto, named = (spec("org/model", kind=kind, dtype=each) for each in ("auto", "float32"))
    share = wanted_share(auto, model, "transformers", "cuda", gpu)
    assert share.dtype == expected
    assert [expected in note for note in share_notes(auto, model, share)] == [True]
    assert wanted_share(named, model, "transformers", "cuda", gpu).dtype == "float32"
    assert wanted_share(auto, model, "transformers", "cpu").dtype == "float32"


@pytest.mark.parametrize("name", ["8b", "gemma"])
@pytest.mark.parametrize(("visible", "gpu"), [("0", T4), ("1", A100)])
def test_a_replica_takes_the_dtype_that_an_informed_plan_would(monkeypatch, name, visible, gpu):
    nvml.install_driver(monkeypatch, [nvml.T4, nvml.A100], visible)
    monkeypatch.setattr(shares, "read_shape", lambda spec: shape(name))
    chat = spec("org/model", max_context=2048)
    blind = replace(wanted_share(chat, shape(name), "transformers", "cuda"), num_gpus=1)
    informed = wanted_share(chat, shape(name), "transformers", "cuda", gpu)
    fitted = fit_to_own_gpus(chat, blind)
    assert (fitted.dtype, fitted.memory_bytes) == (informed.dtype, informed.memory_bytes)
    if informed.dtype == "float32":
        with pytest.raises(LoadError, match="compute_capability"):
            fit_to_own_gpus(chat, replace(blind, num_gpus=0.3))


def test_the_plan_says_that_a_hybrid_gets_no_graphs():
    chat = spec("org/model")
    share = wanted_share(chat, shape("hybrid"), "transformers", "cuda")
    info = expected_info(chat, shape("hybrid"), share)
    assert (info.kernels, info.kernels_reason.partition(":")[0]) == ("triton", "no CUDA graphs")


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
        ("phi3-long", {}, True, "triton"),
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
