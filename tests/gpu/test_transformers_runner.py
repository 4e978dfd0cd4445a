"""The runner suite on the fast path, with tiny transformers models."""

import gc
from functools import partial

import pytest
import torch

from deployments.engine.interfaces import Chunk
from deployments.executors import quantization
from deployments.protocol.specs import Share
from tests.deployments.backends.hf.architectures import tiny
from tests.support import families
from tests.support.families import described, on_modules
from tests.support.models import plain_logits, tiny_model
from tests.support.runner_suite import KV_TOKENS, SLOTS, RunnerSuite, random_tokens
from tests.support.tiny_gpt import paths

WITH_GRAPHS = ["llama", "qwen3", "phi3", "gpt2", "gemma2", "gemma4", "sliding-window"]
DESCRIBED = [*WITH_GRAPHS[:-1], "lfm2", "qwen3.5"]
NAMES = [*DESCRIBED, "sliding-window", "sinks", "chunked"]


def model_of(name):
    return families.tiny(name) if name in DESCRIBED else tiny(name)


def gpu_share(dtype="float32"):
    return Share("transformers", "cuda", dtype, KV_TOKENS, SLOTS, KV_TOKENS, num_gpus=1)


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def runner(name):
    loaded = (described if name in DESCRIBED else on_modules)(model_of(name).cuda(), gpu_share())
    runner, (kernels, reason) = loaded.runner, paths(loaded.execution)
    assert kernels == "triton", reason
    assert reason is None or name not in WITH_GRAPHS
    return runner


@pytest.fixture(scope="module")
def reference(name):
    return partial(plain_logits, model_of(name))


class TestFastPath(RunnerSuite):
    tolerance = 1e-3  # the reference runs on the CPU


@pytest.mark.parametrize(("scheme", "error"), [(None, 0.02), ("int8", 0.05), ("int4", 0.4)])
def test_a_half_precision_or_quantised_model_has_graphs(scheme, error):
    model, text = tiny_model("llama").half(), random_tokens(0, 20)
    quantization.quantize(model, scheme, "cuda")
    model.is_quantized = bool(scheme)
    loaded = on_modules(model.cuda(), gpu_share("float16"), f"llama {scheme}")
    runner = loaded.runner
    assert paths(loaded.execution) == ("triton", None)
    logits, expected = (
        runner.forward([Chunk(0, 0, text, 20)]),
        plain_logits(tiny_model("llama"), text),
    )
    assert (logits.cpu() - expected).norm() / expected.norm() < error
    if scheme == "int4" and torch.cuda.get_device_capability() >= (8, 0):
        assert type(model.model.layers[0].mlp.down_proj) is quantization.CudaInt4Linear


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("scheme", "error"), [(None, 0.05), ("int8", 0.1), ("int4", 0.4)])
def test_a_described_model_in_16_bits_loses_no_fast_part(tmp_path, dtype, scheme, error):
    model, text = families.tiny("qwen3", head_dim=32), random_tokens(0, 20)
    model.save_pretrained(tmp_path)
    settings = {"quantization": scheme, "adapters": str(tmp_path / "adapters")}
    loaded = families.served(tmp_path, gpu_share(dtype), **settings)
    assert paths(loaded.execution) == ("triton", None)
    assert loaded.runner.gathers_adapters
    logits = loaded.runner.forward([Chunk(0, 0, text, 20)]).cpu()
    expected = plain_logits(model, text)
    assert (logits - expected).norm() / expected.norm() < error


@pytest.mark.parametrize("prompt_tokens", [3, 100])  # in a graph, and not
def test_a_step_does_not_wait_for_the_gpu(prompt_tokens):
    model, text = families.tiny("qwen3"), random_tokens(0, 6)
    runner, picks = described(model, gpu_share()).runner, torch.tensor(text[-1:]).cuda()
    runner.forward([Chunk(0, 0, text[:-1], 0)])
    step = [Chunk(0, 5, [~0], 1, picks=picks), Chunk(1, 0, random_tokens(1, prompt_tokens), 0)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = runner.forward(step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert runner.runs_ahead
    torch.testing.assert_close(logits.cpu(), plain_logits(model, text)[-1:], atol=1e-3, rtol=0)


def test_a_model_that_waits_for_the_gpu_serves_without_graphs():
    model, text = tiny_model("llama").cuda(), random_tokens(0, 20)

    def wait(module, inputs):
        inputs[0].sum().item()

    model.model.norm.register_forward_pre_hook(wait)
    loaded = on_modules(model, gpu_share(), "waiting")
    runner, (kernels, reason) = loaded.runner, paths(loaded.execution)
    assert (kernels, reason.partition(":")[0]) == ("triton", "no CUDA graphs")
    logits = runner.forward([Chunk(0, 0, text, 20)]).cpu()
    torch.testing.assert_close(logits, plain_logits(tiny_model("llama"), text), atol=1e-3, rtol=0)


def test_a_runner_s_graphs_outlive_those_of_another():
    first, second = (described(tiny("llama"), gpu_share()).runner for _ in range(2))
    assert first._recorder._stream != second._recorder._stream
    step = [Chunk(0, 0, random_tokens(0, 20), 20)]
    before = second.forward(step)
    del first
    gc.collect()
    torch.cuda.empty_cache()
    bystander = torch.ones(64 << 20, device="cuda")  # takes any memory that was freed
    assert torch.equal(second.forward(step), before)
    assert bystander.eq(1).all()
