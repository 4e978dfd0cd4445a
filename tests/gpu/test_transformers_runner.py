"""The runner suite on the fast path, with tiny transformers models."""

import gc
from functools import partial

import pytest
import torch

from deployments.backends.hf.generate import choose_runner
from deployments.engine.interfaces import Chunk
from deployments.executors import quantization
from deployments.protocol.specs import Share
from tests.deployments.backends.hf.architectures import tiny
from tests.support.models import plain_logits, tiny_model
from tests.support.runner_suite import KV_TOKENS, SLOTS, RunnerSuite, random_tokens

WITH_GRAPHS = ["llama", "qwen3", "gpt2", "soft-capped", "shared-kv"]
NAMES = [
    *WITH_GRAPHS,
    "sinks",
    "chunked",
    "lfm2",
]  # experts or recurrent layers may rule graphs out


def gpu_share(dtype="float32"):
    return Share("transformers", "cuda", dtype, KV_TOKENS, SLOTS, KV_TOKENS, num_gpus=1)


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def runner(name):
    runner, (kernels, reason), _ = choose_runner(tiny(name).cuda(), gpu_share(), name)
    assert kernels == "triton", reason
    assert reason is None or name not in WITH_GRAPHS
    return runner


@pytest.fixture(scope="module")
def reference(name):
    return partial(plain_logits, tiny(name))


class TestFastPath(RunnerSuite):
    tolerance = 1e-3  # the reference runs on the CPU


@pytest.mark.parametrize(("scheme", "error"), [(None, 0.02), ("int8", 0.05), ("int4", 0.4)])
def test_a_half_precision_or_quantised_model_has_graphs(scheme, error):
    model, text = tiny_model("llama").half(), random_tokens(0, 20)
    quantization.quantize(model, scheme, "cuda")
    model.is_quantized = bool(scheme)
    runner, report, _ = choose_runner(model.cuda(), gpu_share("float16"), f"llama {scheme}")
    assert report == ("triton", None)
    logits, expected = (
        runner.forward([Chunk(0, 0, text, 20)]),
        plain_logits(tiny_model("llama"), text),
    )
    assert (logits.cpu() - expected).norm() / expected.norm() < error
    if scheme == "int4" and torch.cuda.get_device_capability() >= (8, 0):
        assert type(model.model.layers[0].mlp.down_proj) is quantization.CudaInt4Linear


def test_a_model_that_waits_for_the_gpu_serves_without_graphs():
    model, text = tiny_model("llama").cuda(), random_tokens(0, 20)

    def wait(module, inputs):
        inputs[0].sum().item()

    model.model.norm.register_forward_pre_hook(wait)
    runner, (kernels, reason), _ = choose_runner(model, gpu_share(), "waiting")
    assert (kernels, reason.partition(":")[0]) == ("triton", "no CUDA graphs")
    logits = runner.forward([Chunk(0, 0, text, 20)]).cpu()
    torch.testing.assert_close(logits, plain_logits(tiny_model("llama"), text), atol=1e-3, rtol=0)


def test_a_runner_s_graphs_outlive_those_of_another():
    (first, _, _), (second, _, _) = (
        choose_runner(tiny("llama").cuda(), gpu_share(), "llama") for _ in range(2)
    )
    assert first._recorder._stream != second._recorder._stream
    step = [Chunk(0, 0, random_tokens(0, 20), 20)]
    before = second.forward(step)
    del first
    gc.collect()
    torch.cuda.empty_cache()
    bystander = torch.ones(64 << 20, device="cuda")  # takes any memory that was freed
    assert torch.equal(second.forward(step), before)
    assert bystander.eq(1).all()
