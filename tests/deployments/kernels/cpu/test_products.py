"""Every weight format's product against its expanded weights, on each instruction set."""

import random
from dataclasses import replace

import pytest
import torch
from torch import nn

from deployments.executors.packed_linear import Packer, pack_model
from deployments.executors.weights import Weights, from_grouped, to_int4, to_int8, to_int16, to_q8_0
from deployments.files.quantized_tensors import GroupedCodes
from deployments.models.formats import GGUF_FORMATS, GROUP
from tests.support.kernels import INSTRUCTION_SETS, kernels_for, needs_kernels, random_blocks

pytestmark = needs_kernels

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
FORMATS = [*GGUF_FORMATS, *(f"mapped {name}" for name in FLOATS), "INT8", "U4", "U8"]


@pytest.fixture(scope="module", params=INSTRUCTION_SETS)
def packer(request):
    return Packer(kernels_for(request.param))


def random_weights(name, rng):
    outputs, is_mapped = rng.choice([1, 7, 32, 50, 67]), name.startswith("mapped")
    if (name := name.removeprefix("mapped ")) in (*FLOATS, "INT8"):
        inputs = rng.choice([32, 96, 1056] if is_mapped else [1, 7, 64, 300, 1056])
        weight = torch.randn(outputs, inputs) * torch.logspace(
            0, -6, inputs
        )  # float16's subnormals
        if name == "INT8":
            return to_int8(weight, None)
        return replace(Weights.of_floats(weight.to(FLOATS[name])), is_mapped=is_mapped)
    if name in GGUF_FORMATS:
        inputs = GGUF_FORMATS[name].weights * rng.choice([1, 3, 5])
        return random_blocks(name, outputs, inputs, rng.randrange(1000))
    bits, size, groups = int(name[1]), rng.choice([32, 64, 128]), rng.choice([1, 3])
    codes = torch.randint(1 << bits, (outputs, groups * size), dtype=torch.uint8)
    zeros = torch.randint(1 << bits, (outputs, groups), dtype=torch.int16)
    order = rng.choice([None, torch.randperm(groups * size).int()])
    grouped = GroupedCodes(bits, codes, torch.rand(outputs, groups).half().float(), zeros, order)
    weights = from_grouped(grouped, None)
    assert weights.floats().equal(grouped.dequantize())
    return weights


def as_rounded(x, weights):
    """What an integer product takes x to be."""
    order, size = weights.order, 256 if weights.format.name.endswith("_K") else GROUP
    groups = (x if order is None else x[:, order]).unflatten(1, (-1, size))
    most = groups.abs().amax(-1, keepdim=True)
    inverse = torch.tensor(127.0) / most.clamp(min=1e-30)
    rounded = ((groups * inverse).round() * (most / 127)).flatten(1)
    return rounded if order is None else rounded[:, order.argsort()]


@pytest.mark.parametrize("name", FORMATS)
def test_a_product_equals_its_reference_and_ignores_batch_mates(packer, name):
    rng = random.Random(name)
    torch.manual_seed(0)
    for _ in range(4):
        weights = random_weights(name, rng)
        weights = replace(weights, bias=rng.choice([None, torch.randn(len(weights.data))]))
        layer, weight = packer.pack(weights), weights.floats().double()
        x = torch.randn(200, weights.inputs) * torch.logspace(-3, 6, 200)[:, None]
        x[3], x[4], x[5] = 0, 1, -1
        is_integer = weights.data.dtype is torch.uint8
        seen = (as_rounded(x, weights) if is_integer else x).double()
        bias = torch.zeros(1) if weights.bias is None else weights.bias
        found, size = layer(x), seen.abs() @ weight.abs().T + bias.abs()
        assert ((found - seen @ weight.T - bias).abs() <= 2e-5 * size).all()
        for rows in (0, 1, 2, 3, 4, 5, 6, 7, 13, 25, 97):
            assert layer(x[8 : 8 + rows]).equal(found[8 : 8 + rows])
        x[1, -1] = torch.nan
        assert layer(x[:3]).isnan().sum(1).tolist() == [0, len(weight), 0]


@pytest.mark.parametrize("inputs", [1, 40, 768, 12288])
def test_int16_products_are_as_close_as_float16s_and_cannot_overflow(packer, inputs):
    torch.manual_seed(0)
    weight, x = (
        torch.randn(50, inputs),
        torch.randn(30, inputs) * torch.logspace(-6, 6, 30)[:, None],
    )
    weight[0], weight[1, 0], x[0], x[1, 0] = 1, 1e3, 0, 1e3
    x[2:6] = torch.cat([weight[:3], -weight[:1]])  # the largest sums
    layer = packer.pack(to_int16(weight, None, packer.kernels.INT16_LENGTH))
    error = layer(x) - x.double() @ weight.double().T
    assert (error.abs() <= 3e-3 * x.norm(dim=1, keepdim=True) * weight.norm(dim=1)).all()
    assert error[8:, 2:].norm() < 1.5e-3 * (x[8:] @ weight[2:].T).norm()
    assert all(layer(x[3 : 3 + rows]).equal(layer(x)[3 : 3 + rows]) for rows in (1, 5, 13))
    x[1, -1] = torch.nan
    assert layer(x[:3]).isnan().sum(1).tolist() == [0, 50, 0]


def test_storing_weights_narrow_changes_no_bit():
    torch.manual_seed(0)
    weight, x = torch.randn(64, 80).bfloat16().float(), torch.randn(9, 80)
    model = nn.Sequential(*(nn.Linear(80, 64, bias=False) for _ in range(2)))
    for layer in model:
        layer.weight.data = weight.clone()
    model[1].weight.data[0, 0] += 1e-5  # so this one is stored whole
    pack_model(model, torch.float32)
    narrow, wide = model
    assert (narrow.format, wide.format) == ("BF16", "F32")
    assert narrow(x)[:, 1:].equal(wide(x)[:, 1:])
    assert narrow.rows(torch.tensor([63, 2])).float().equal(weight[[63, 2]])
    with pytest.raises(ValueError, match="float rows of 80"):
        narrow(x.double())


def test_the_search_for_int4_scales_beats_each_groups_range_and_keeps_zero():
    torch.manual_seed(0)
    weight = torch.distributions.StudentT(5).sample((64, 512)) / 50
    groups = weight.unflatten(1, (-1, GROUP))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    by_range = ((groups - low) / (step := (high - low) / 15)).round() * step + low
    error = (to_int4(weight, None).floats() - weight).square().sum()
    assert error < (by_range - groups).square().sum()
    assert error < 0.95 * ((groups / step).round() * step - groups).square().sum()
    weight[:, ::GROUP] = 0
    assert (to_int4(weight, None).floats()[:, ::GROUP, None].abs() < step / 100).all()
    assert (to_q8_0(weight, None).floats() - weight).square().sum() < error / 100
