"""The kernels between a layer's products, and those of adapters, against torch."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from deployments.adapters.lora import Factors
from deployments.executors import low_rank
from deployments.executors.kv_pool import new_layer
from deployments.executors.torch_layers import gated, rotate
from deployments.models.description import Activation, Attention, Matrix, Norm, Rotary
from tests.gpu.device import DEVICE, ON_GPU, TOLERANCES

pytest.importorskip("triton")
from deployments.kernels.cuda.add_norm import add_norm
from deployments.kernels.cuda.gated_activation import gated_activation
from deployments.kernels.cuda.gathered_low_rank import add_low_rank
from deployments.kernels.cuda.rotate_and_store import rotate_and_store

INTERPRETABLE = True


@pytest.fixture(params=TOLERANCES, ids=str)
def randn(request):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape).to(DEVICE, request.param)


def assert_close(found, expected):
    tolerance = TOLERANCES[found.dtype]
    torch.testing.assert_close(found.float(), expected.float(), atol=tolerance, rtol=tolerance)


def matrix(name, outputs, inputs=8):
    return Matrix(name, range(outputs), inputs, outputs)


@pytest.mark.parametrize("shape", [(0, 64), (37, 72), (3, 2, 24), (2, 5000)], ids=str)
@pytest.mark.parametrize(("centred", "adds"), [(False, True), (False, False), (True, True)])
def test_add_and_norm(randn, shape, centred, adds):
    x, addend = 0.1 * randn(*shape) + 0.2, 0.1 * randn(*shape) if adds else None
    gain, bias = randn(shape[-1]).float(), randn(shape[-1]).float() if centred else None
    total, normed = add_norm(x, addend, gain, bias, 0.01, centred)
    assert total.equal(x + addend if adds else x)
    if centred:
        assert_close(normed, F.layer_norm(total.float(), gain.shape, gain, bias, 0.01))
    else:
        assert_close(normed, F.rms_norm(total.float(), gain.shape, gain, 0.01))


@pytest.mark.parametrize("activation", get_args(Activation))
@pytest.mark.parametrize("shape", [(19, 72), (2, 1100)], ids=str)
def test_gated_activation(randn, activation, shape):
    gate_up = 4 * randn(shape[0], 2 * shape[1])
    gate_up[0, :2] = torch.tensor([-500, 500])  # exp overflows
    assert_close(gated_activation(gate_up, activation), gated(gate_up.float(), activation))


SIZE, HEADS, KV_HEADS = 24, 6, 2
NORMS = {f"{name}_norm": Norm(SIZE, 0.1 * i) for i, name in enumerate(("query", "key", "value"), 1)}
PARTIAL = Rotary((1.0,) * 5)
LAYERS = {
    "no rotation": {},
    "whole heads": {"rotary": Rotary((1.0,) * (SIZE // 2))},
    "norms, part of a head": {"rotary": PARTIAL} | NORMS,
    "interleaved": {"rotary": replace(PARTIAL, interleaved=True)} | NORMS,
    "gated": {"rotary": PARTIAL, "gated": True, "query": matrix("q", 2 * HEADS * SIZE)},
    "keys as values": {"rotary": PARTIAL, "value": None} | NORMS,
    "shared keys": {"rotary": PARTIAL, "key": None, "value": None},
}


@pytest.mark.parametrize("name", LAYERS)
def test_rotation_with_the_kv_write(randn, name):
    query, key = matrix("q", HEADS * SIZE), matrix("k", KV_HEADS * SIZE)
    a = replace(Attention(query, key, key, query, HEADS, KV_HEADS, SIZE, 1, 0), **LAYERS[name])
    rows, sizes = 37, [each.outputs for each in (a.query, a.key, a.value) if each]
    qkv, cells = randn(rows, sum(sizes)), torch.randperm(50, device=DEVICE)[:rows]
    norms = a.query_norm, a.key_norm, a.value_norm
    gains = [each and randn(SIZE) for each in norms]
    angles = [a.rotary and randn(rows, 2, len(a.rotary.frequencies)).tanh() for _ in range(2)]
    layer = [x.zero_() for x in new_layer(50, *[randn(0, KV_HEADS, SIZE)] * 2)] if a.key else None

    def expected(part, index, heads):
        x = part.float().unflatten(1, (heads, -1))[..., :SIZE]
        if norm := norms[index]:
            x = F.rms_norm(x, [SIZE], gains[index].float(), norm.epsilon)
        if index == 2 or not a.rotary:
            return x
        return rotate(x, *angles[index].float().split(1, dim=1), a.rotary.interleaved)

    parts = qkv.split(sizes, dim=1)
    assert_close(
        rotate_and_store(a, qkv, gains, angles, layer, cells), expected(parts[0], 0, HEADS)
    )
    for index, stored in enumerate(layer or (), 1):
        own = expected(parts[1 if index == 1 else -1], index, KV_HEADS)
        assert_close(stored, torch.zeros_like(stored).float().index_copy_(0, cells, own))


@pytest.mark.parametrize("rows", [40, 600])  # with the inputs split, and whole
@pytest.mark.parametrize("outputs", [(300, 40, 24), (70,)], ids=str)
def test_each_row_gets_its_own_adapter(randn, rows, outputs):
    inputs, random = 4100 if ON_GPU else 300, np.random.default_rng(0)
    matrices = [matrix(f"m{i}", count, inputs) for i, count in enumerate((5, *outputs))]
    x, y = randn(rows, inputs), randn(rows, sum(outputs))

    def adapter(rank, adapted):
        shapes = ((m, (rank, inputs), (m.outputs, rank)) for m in adapted)
        scale = (rank * inputs) ** -0.5
        parts = (Factors(m, *map(random.standard_normal, both), scale) for m, *both in shapes)
        factors = low_rank.torch_factors(parts, x.dtype, DEVICE)
        directory = low_rank.directory_of(factors, matrices, DEVICE)
        return low_rank.AdapterWeights(factors, directory=directory)

    low, high = adapter(3, matrices), adapter(40, matrices[-1:])
    runs = (0, 1, low), (1, 18, low), (20, 21, high), (rows - 2, rows, low)
    segments = [low_rank.Segment(slice(start, stop), own) for start, stop, own in runs]
    expected = y.clone()
    for own, part in zip(matrices[1:], expected.split(outputs, dim=1), strict=True):
        low_rank.add_updates(part, x, own, segments)
    spans = np.pad(low_rank.adapter_spans(segments), ((0, 1), (0, 0)))  # as in a bucket
    add_low_rank(torch.from_numpy(spans).to(DEVICE), y, x, 1, outputs)
    assert_close(y, expected)
