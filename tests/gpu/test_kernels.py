"""The Triton kernels against torch, on seeded random batches."""

import pytest
import torch

from deployments.torch_runtime.quantization import Int8Linear
from deployments.torch_runtime.runner import PagedRunner
from tests.gpu.device import DEVICE, ON_GPU, TOLERANCES
from tests.support.attention import OPTIONS, check_attention

pytest.importorskip("triton")
from deployments.torch_runtime.attention import triton as triton_attention
from deployments.torch_runtime.triton_runner import TritonRunner

INTERPRETABLE = True
LENGTHS = [2100, 40, 333, 9] if ON_GPU else [150, 6]
CHUNK_SIZES = (1, 1, 1, 5, 70, 200) if ON_GPU else (1, 5, 70, 70)


def triton_runner(graph_rows=0):
    def make(forward):
        runner = TritonRunner(forward, 0, sum(LENGTHS), DEVICE, len(LENGTHS), max(LENGTHS))
        if graph_rows:
            runner.capture(graph_rows)
        return runner

    return make


def check(make_runner, options, dtype=torch.float32, **settings):
    settings |= {"chunk_sizes": CHUNK_SIZES, "device": DEVICE}
    check_attention(make_runner, LENGTHS, options, dtype, TOLERANCES[dtype], **settings)


# In the interpreter, 6 programs split the keys of decodes and leave those of prefills whole.
@pytest.mark.parametrize("programs", [1, 2400] if ON_GPU else [6])
@pytest.mark.parametrize("name", OPTIONS)
def test_attention_equals_sdpa(monkeypatch, name, programs):
    monkeypatch.setattr(triton_attention, "_wanted_programs", lambda device: programs)
    check(triton_runner(), OPTIONS[name])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_attention_in_padded_buckets(dtype):
    check(triton_runner(graph_rows=8), {"window": 100}, dtype)


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 64), (2, 64), (2, 64)),
        ((7, 128), (1, 128), (1, 128)),
        ((2, 192), (1, 192), (1, 128)),
        ((2, 256), (1, 256), (1, 256)),
    ],
    ids=str,
)
def test_attention_over_other_heads(shapes):
    check(triton_runner(), {}, torch.float16, shapes=shapes)


@pytest.mark.skipif(not ON_GPU, reason="tests/deployments has the CPU's")
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_plain_attention(name, dtype):
    check(lambda forward: PagedRunner(forward, 0, sum(LENGTHS), DEVICE), OPTIONS[name], dtype)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("rows", [0, 1, 19, 70])
def test_int8_equals_its_expanded_weights(rows, dtype):
    torch.manual_seed(0)
    layer = Int8Linear(torch.randn(50, 160, device=DEVICE) / 32, None)
    x = torch.randn(rows, 160, device=DEVICE).to(dtype)
    layer.uses_triton = True
    expected = x.float() @ layer.weight.T
    torch.testing.assert_close(layer(x).float(), expected, atol=TOLERANCES[dtype], rtol=0)
