import platform

import numpy as np
import pytest
import torch
from deployments.backends.hf.fused_decoder import FusedDecoder
from deployments.backends.hf.fused_encoder import accelerate_encoder
from torch import nn
from transformers import AutoConfig, AutoModelForSequenceClassification

from deployments.engine.interfaces import Chunk
from deployments.executors.packed_linear import PackedLinear, Packer, pack_linears
from deployments.executors.quantization import Int8Linear
from deployments.executors.runner import PagedRunner
from deployments.kernels.cpu import build as cpu_kernels
from deployments.kernels.cpu.attention import Layout
from tests.support.models import TINY, cpu_share, plain_logits, tiny_model
from tests.support.runner_suite import random_tokens

needs_kernels = pytest.mark.skipif(not cpu_kernels.c_compiler(), reason="needs Linux and gcc")


def disturbed(model):
    """Norms start as ones and biases as zeros, which would hide a mix-up."""
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.add_(torch.randn_like(weight) / 2)
    return model


def packed(linear):
    model = nn.Sequential(linear)
    pack_linears(model)
    return model[0]


@needs_kernels
@pytest.mark.parametrize("exact_in_bfloat16", [False, True])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (7, 5), (64, 33), (300, 1000)])
@torch.inference_mode()
def test_linear_equals_torch_and_ignores_batch_mates(inputs, outputs, exact_in_bfloat16):
    torch.manual_seed(0)
    linear = nn.Linear(inputs, outputs, bias=outputs != 33)
    if exact_in_bfloat16:
        linear.weight.copy_(linear.weight.bfloat16())
    x = torch.randn(200, 2 * inputs)[:, ::2]
    expected = linear(x)
    layer = packed(linear)
    assert layer.panels.element_size() == (2 if exact_in_bfloat16 else 4)
    everything = layer(x[None])[0]
    torch.testing.assert_close(everything, expected, atol=1e-5, rtol=0)
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 17, 97):
        assert torch.equal(layer(x[:rows]), everything[:rows])
    with pytest.raises(ValueError, match="float32 rows"):
        layer(x.double())


@needs_kernels
@pytest.mark.parametrize("outputs", [32, 50])
def test_int8_codes_give_the_product_with_their_expanded_weights(outputs):
    torch.manual_seed(0)
    coded, x = Int8Linear(torch.randn(outputs, 96), torch.randn(outputs)), torch.randn(20, 96)
    layer = packed(coded)
    assert layer.panels.element_size() == 1
    torch.testing.assert_close(layer(x), x @ coded.weight.T + coded.bias, atol=1e-4, rtol=0)
    assert torch.equal(layer(x[:1]), layer(x)[:1])


@pytest.fixture(scope="module", params=["native", "x86-64-v3", "x86-64"])
def packer(request):
    """Each width of vector has code of its own, and a machine would run only its widest."""
    if request.param != "native" and torch.backends.cpu.get_cpu_capability()[:3] != "AVX":
        pytest.skip(f"needs AVX2, which this {platform.machine()} lacks")
    flags = [] if request.param == "native" else [f"-march={request.param}"]
    return Packer(cpu_kernels.build_kernels(flags))


@needs_kernels
@pytest.mark.parametrize("inputs", [32, 4128])
@pytest.mark.parametrize("form", ["float32", "bfloat16", "int8", "q8"])
def test_every_form_of_weights_on_every_instruction_set(packer, form, inputs):
    torch.manual_seed(0)
    codes, bias = torch.randint(-128, 128, (50, inputs), dtype=torch.int8), torch.randn(50)
    scales = torch.rand(50, inputs // 32 if form == "q8" else 1)
    weight = (codes.view(*scales.shape, -1) * scales[..., None]).flatten(1)
    weight = weight.bfloat16().float() if form == "bfloat16" else weight
    stored = {"int8": (codes, bias, scales[:, 0]), "q8": (codes, bias, scales)}
    layer = packer.pack(*stored.get(form, (weight, bias)))
    x = torch.randn(130, inputs) * torch.logspace(0, 6, 130)[:, None]
    x[3] = 0
    expected, found = x.double() @ weight.double().T + bias, layer(x)
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 5e-5
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 17, 97):
        assert torch.equal(layer(x[:rows]), found[:rows])
    x[1, 5] = torch.nan
    assert layer(x[:3]).isnan().sum(1).tolist() == [0, 50, 0]


@needs_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("size", "repeats", "window"), [(5, 1, None), (64, 3, None), (80, 7, 70)])
def test_attention_on_every_instruction_set(packer, dtype, size, repeats, window):
    torch.manual_seed(0)
    keys, values = torch.randn(2, 400, 2, size).to(dtype)
    cells = torch.randperm(400).numpy()
    branch = np.concatenate([cells[:150], cells[300:350]])
    sequences = [(130, cells[:140]), (1, cells[:260]), (2, branch), (1, cells[399:])]
    query = 3 * torch.randn(134, 2 * repeats, size)
    found = Layout(sequences, causal=True).attend(packer._kernels, query, keys, values, 0.1, window)
    seen = [each[: len(each) - count + 1 + i] for count, each in sequences for i in range(count)]
    for row, table in enumerate(seen):
        k, v = (x[table[-(window or 400) :]].double().transpose(0, 1) for x in (keys, values))
        weights = (0.1 * query[row].double().view(2, repeats, size) @ k.mT).softmax(dim=-1)
        assert (found[row] - (weights @ v).flatten(0, 1)).abs().max() < 1e-5


@needs_kernels
def test_storing_weights_narrow_changes_no_bit():
    torch.manual_seed(0)
    weight, x = torch.randn(64, 80).bfloat16().float(), torch.randn(9, 80)
    layers = [nn.Linear(80, 64, bias=False) for _ in range(2)]
    for layer in layers:
        layer.weight.data = weight.clone()
    layers[1].weight.data[0, 0] += 1e-5  # so this one is stored whole
    narrow, wide = map(packed, layers)
    assert narrow.panels.nbytes * 2 == wide.panels.nbytes
    assert torch.equal(narrow(x)[:, 1:], wide(x)[:, 1:])


@needs_kernels
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
@torch.no_grad()
def test_fused_layers_equal_transformers(family):
    model, text = disturbed(tiny_model(family)), random_tokens(0, 40)
    model.model.layers[0].mlp.gate_proj.weight[:4] *= 500  # beyond the range of e^x
    expected = plain_logits(model, text)
    pack_linears(model)
    runner = PagedRunner(FusedDecoder(model), 128, 64, "cpu")
    assert runner.forward([Chunk(0, 0, text[:9], 0)]).shape == (0, 128)
    found = runner.forward([Chunk(0, 9, text[9:], 31), Chunk(1, 0, text[:1], 1)])
    torch.testing.assert_close(found, torch.cat([expected[9:], expected[:1]]), atol=1e-4, rtol=0)


@needs_kernels
@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "camembert"])
@torch.no_grad()
def test_the_fused_encoder_equals_transformers_at_every_length(family):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **TINY)
    model = disturbed(AutoModelForSequenceClassification.from_config(config).eval())
    mask = torch.arange(35) < torch.arange(1, 36)[:, None]
    inputs = {
        "input_ids": torch.randint(3, 128, mask.shape) * mask,
        "attention_mask": mask.long(),
        "token_type_ids": torch.randint(2, mask.shape),
    }
    expected = model(**inputs).logits
    encoder, report = accelerate_encoder(model, cpu_share())
    assert report == ("cpu", None)
    ids, type_ids = (inputs[name][mask].numpy() for name in ("input_ids", "token_type_ids"))
    found = encoder.logits(ids, mask.sum(dim=1).numpy(), type_ids)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_without_a_compiler_torch_runs_it_and_the_log_says_why(monkeypatch, caplog):
    monkeypatch.setattr(cpu_kernels, "c_compiler", lambda: None)
    cpu_kernels._loaded.cache_clear()
    try:
        assert not isinstance(packed(nn.Linear(4, 4)), PackedLinear)
    finally:
        cpu_kernels._loaded.cache_clear()
    assert "gcc" in caplog.text
