from dataclasses import replace

import pytest

from deployments.files.gguf_types import gguf_type
from deployments.sizing import hardware
from deployments.sizing.backend_descriptor import Runtimes
from deployments.sizing.memory_estimate import estimate
from deployments.sizing.model_shape import from_config
from deployments.sizing.shares import PlanError, choose_backend, standalone_share, wanted_share
from tests.support.planning import CONFIGS, GIB, spec

SHAPES = {name: from_config(config) for name, config in CONFIGS.items()}
SHAPES["gguf"] = replace(SHAPES["135m"], format="gguf", quant_method="q8_0")
SHAPES["onnx"] = replace(SHAPES["bert"], format="onnx")
SHAPES["nanogpt"] = replace(SHAPES["gpt2"], format="pickle", is_bare_gpt=True)


def resolve(model, kind, on="cpu", runtimes=None, **settings):
    wanted = spec("unused", kind, **settings)
    backend = choose_backend(wanted, SHAPES[model], on, runtimes or Runtimes())
    return wanted_share(wanted, SHAPES[model], backend, on)


@pytest.mark.parametrize(
    ("model", "kind", "settings", "backend"),
    [
        ("135m", "chat", {}, "transformers"),
        ("135m", "chat", {"on": "cuda"}, "transformers"),
        ("135m", "chat", {"quantization": "q4_0"}, "llama_cpp"),
        ("gguf", "chat", {"quantization": "int8"}, "native"),
        ("gguf", "gpt", {}, "native"),
        ("gguf", "gpt", {"on": "cuda"}, "llama_cpp"),
        ("gguf", "action", {"runtimes": Runtimes(slow_kernels="no gcc")}, "llama_cpp"),
        ("135m", "action", {}, "llama_cpp"),
        ("gpt2", "gpt", {}, "native"),
        ("nanogpt", "gpt", {}, "native"),
        ("135m", "gpt", {}, "transformers"),
        ("bert", "reranker", {}, "transformers"),
        ("bert", "reranker", {"on": "cuda"}, "vllm"),
        ("bert", "reranker", {"runtimes": Runtimes(on_cpu=Runtimes().on_gpu)}, "vllm"),
        ("kalm", "reranker", {"on": "cuda"}, "transformers"),
        ("onnx", "reranker", {"on": "cuda"}, "onnx"),
    ],
)
def test_auto_backend(model, kind, settings, backend):
    assert resolve(model, kind, **settings).backend == backend


@pytest.mark.parametrize(
    ("model", "kind", "settings", "message"),
    [
        ("135m", "chat", {"backend": "native"}, "native runs no chat model"),
        ("135m", "gpt", {"backend": "native"}, "GPT-2 layout only"),
        ("nanogpt", "gpt", {"backend": "transformers"}, "backend: native"),
        ("gpt2", "action", {"backend": "llama_cpp"}, "converted to GGUF, not gpt2"),
        ("gguf", "chat", {"backend": "transformers"}, "cannot read gguf"),
        ("gguf", "chat", {"quantization": "q4_0"}, "q8_0 already"),
        ("135m", "chat", {"backend": "vllm", "quantization": "q8_0"}, "has no q8_0"),
        ("135m", "chat", {"quantization": "gptq", "on": "cuda"}, "needs a checkpoint"),
        ("8b-awq", "chat", {"backend": "llama_cpp"}, "cannot read awq"),
        ("kalm", "reranker", {"backend": "vllm"}, "vllm runs no kalm reranker"),
        ("kalm", "reranker", {"dtype": "float16"}, "overflows"),
        ("qwen3", "reranker", {"backend": "onnx"}, "onnx runs no qwen3 reranker"),
        ("135m", "chat", {"backend": "onnx", "dtype": "bfloat16"}, "no bfloat16"),
        ("onnx", "reranker", {"quantization": "int8"}, "not quantised again"),
        ("gpt2", "gpt", {"max_context": 2048}, "2048, above the model's limit of 1024"),
        ("135m", "action", {"max_concurrency": 257}, "at most 256"),
    ],
)
def test_what_cannot_work_is_refused(model, kind, settings, message):
    with pytest.raises(PlanError, match=message):
        resolve(model, kind, **settings)


def test_kalm_never_gets_float16():
    assert resolve("kalm", "reranker", on="cuda").dtype == "bfloat16"


def test_only_a_decoder_reranker_on_vllm_has_kv():
    qwen3 = resolve("qwen3", "reranker", on="cuda")
    assert qwen3.kv_tokens >= qwen3.max_context == 2048
    assert (
        resolve("qwen3", "reranker").kv_bytes
        == resolve("bert", "reranker", on="cuda").kv_bytes
        == 0
    )


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("action", {}, "q8_0"),
        ("action", {"dtype": "float32"}, "f32"),
        ("action", {"quantization": "int4"}, "q4_0"),
        ("chat", {}, "f32"),
        ("chat", {"quantization": "q5_1"}, "q5_1"),
    ],
)
def test_gguf_type(kind, settings, expected):
    assert gguf_type(spec("unused", kind, **settings), "float32") == expected


def test_quantisation_shrinks_the_weights():
    def weights_gib(model, **settings):
        share = resolve(model, "chat", on="cuda", **settings)
        return estimate(spec("unused", **settings), SHAPES[model], share).weights_bytes / GIB

    assert weights_gib("8b") == pytest.approx(15, abs=0.1)
    assert 8 < weights_gib("8b", quantization="int8") < 10
    assert 4.5 < weights_gib("8b", quantization="int4") < 6
    assert 4.5 < weights_gib("8b-awq") < 6


def test_standalone_share_fits_this_machine(shelf, monkeypatch):
    monkeypatch.setattr(hardware, "ram_bytes", lambda: 12 * GIB)
    monkeypatch.setattr(hardware, "gpu_memory_bytes", list)
    share = standalone_share(spec(shelf["1b"], cpus=2))
    assert (share.device, share.threads) == ("cpu", 2)
    assert share.max_context < 131072
    assert 10 * GIB < share.memory_bytes < 12 * GIB
    with pytest.raises(PlanError, match="no NVIDIA GPU"):
        standalone_share(spec(shelf["1b"]), "cuda")
