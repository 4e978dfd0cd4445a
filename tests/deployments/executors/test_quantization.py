import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from deployments.backends.hf import descriptor
from deployments.backends.hf.weights import load_pretrained
from deployments.engine.interfaces import Chunk
from deployments.errors import LoadError
from deployments.executors import quantization
from deployments.executors.quantization import (
    CpuInt4Linear,
    Int4Linear,
    Int8Linear,
    QuantizedLinear,
    quantize,
)
from deployments.protocol.specs import ChatSpec
from tests.support.families import on_modules, served, tiny
from tests.support.models import (
    SMOL,
    cpu_share,
    hub_tokenizer,
    plain_logits,
    plain_model,
    tiny_model,
)
from tests.support.runner_suite import random_tokens

LAYERS = {Int8Linear: (0.01, 1.05), Int4Linear: (0.1, 0.625), CpuInt4Linear: (0.1, 0.625)}


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def random_layer(out_features=96, in_features=128):
    torch.manual_seed(0)
    return nn.Linear(in_features, out_features).requires_grad_(False)


def load_tiny(folder, scheme, model_type="llama", **overrides):
    tiny_model(model_type, **overrides).save_pretrained(folder)
    spec = ChatSpec(source=str(folder), quantization=scheme)
    return load_pretrained(AutoModelForCausalLM, folder, spec, cpu_share())


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("shape", [(1,), (5,), (2, 40), (0,)])
def test_a_layer_is_small_and_close_to_the_float_one(kind, shape):
    plain, (error, bytes_per_weight) = random_layer(), LAYERS[kind]
    layer = kind(plain.weight, plain.bias)
    x = torch.randn(*shape, 128)
    assert layer.codes.nbytes + layer.scales.nbytes <= bytes_per_weight * plain.weight.numel()
    assert relative_error(layer.weight, plain.weight) < error
    torch.testing.assert_close(layer(x), x @ layer.weight.T + plain.bias, atol=0.02, rtol=0)


@pytest.mark.parametrize("kind", [Int8Linear, Int4Linear])
def test_a_layer_of_several_slabs(kind):
    plain = random_layer(2100, 1024)
    layer, x = kind(plain.weight, None), torch.randn(20, 1024)
    torch.testing.assert_close(layer(x), x @ layer.weight.T)


@pytest.mark.parametrize("kind", LAYERS)
def test_rows_of_zeros_stay_zero(kind):
    layer = kind(torch.zeros(32, 64), None)
    assert layer(torch.ones(1, 64)).abs().max() < 1e-9


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("rows", [2, 40])
def test_a_row_is_untouched_by_its_batch_mates(kind, rows):
    layer = kind(random_layer().weight, None)
    quiet = torch.randn(rows, 128)
    loud = torch.cat([quiet[:1], 1000 * quiet[1:]])
    assert torch.equal(layer(quiet)[0], layer(loud)[0])
    assert relative_error(layer(loud)[0], layer(quiet[:1])[0]) < 2**-7  # bfloat16's rounding


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize(("scheme", "error"), [("int8", 0.05), ("int4", 0.4)])
def test_a_quantised_model_still_batches(tmp_path, model_type, scheme, error):
    model, plain = load_tiny(tmp_path, scheme, model_type), tiny_model(model_type)
    assert type(model.lm_head) is Int8Linear
    assert not [n for n, p in model.named_parameters() if p.ndim == 2 and "proj" in n]
    runner, text = on_modules(model).runner, random_tokens(0, 20)
    assert runner.rewinds
    beside = [
        runner.forward([Chunk(0, 0, text, 20), Chunk(1, 0, random_tokens(seed, 9), 0)])
        for seed in (1, 2)
    ]
    assert torch.equal(*beside)
    assert 0 < relative_error(beside[0], plain_logits(plain, text)) < error


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("name", ["llama", "mixtral"])
@pytest.mark.parametrize(("scheme", "error"), [("int8", 0.05), ("int4", 0.4)])
def test_a_described_model_is_quantised_on_both_executors(tmp_path, kernels, name, scheme, error):
    (plain := tiny(name)).save_pretrained(tmp_path)
    loaded, text = (
        served(tmp_path, cpu_share(kernels=kernels), quantization=scheme),
        random_tokens(0, 20),
    )
    assert loaded.execution.layers == {"auto": "c", "plain": "torch"}[kernels]
    found, expected = loaded.runner.forward([Chunk(0, 0, text, 20)]), plain_logits(plain, text)
    assert error / 20 < ((found - expected).norm(dim=1) / expected.norm(dim=1)).median() < error


@pytest.mark.slow
@pytest.mark.parametrize(("quantization", "most"), [("int8", 0.03), ("int4", 0.25)])
def test_quantising_bounds_smollm2s_loss_in_perplexity_and_batches(quantization, most):
    text = " ".join((Path(__file__).parents[3] / "LICENSE").read_text().split())
    ids = hub_tokenizer(SMOL)(text).input_ids[:384]
    runner = served(SMOL, quantization=quantization).runner
    assert runner.rewinds

    def perplexity(logits):
        return cross_entropy(logits[:-1], torch.tensor(ids[1:])).exp().item()

    expected = perplexity(plain_logits(plain_model(SMOL), ids))
    assert perplexity(runner.forward([Chunk(0, 0, ids, len(ids))])) == pytest.approx(
        expected, rel=most
    )


def test_a_model_that_reads_its_layers_weights_itself(tmp_path):
    settings = {"state_size": 4, "time_step_rank": 32}
    model, text = load_tiny(tmp_path, "int8", "mamba", **settings), random_tokens(0, 8)
    assert isinstance(model.backbone.layers[0].mixer.dt_proj, QuantizedLinear)
    expected = plain_logits(tiny_model("mamba", **settings), text)
    assert relative_error(plain_logits(model, text), expected) < 0.05


@pytest.mark.parametrize("is_missing", [True, False])
@pytest.mark.parametrize(
    ("scheme", "kernel"), [("int8", "_weight_int8pack_mm"), ("int4", "_weight_int4pack_mm_for_cpu")]
)
def test_a_missing_or_wrong_private_kernel_is_not_used(monkeypatch, scheme, kernel, is_missing):
    works = quantization._kernel_works.__wrapped__
    assert works(Int8Linear if scheme == "int8" else CpuInt4Linear, torch.device("cpu"))
    real = getattr(torch, kernel)
    monkeypatch.setattr(torch, kernel, None if is_missing else lambda *args: -real(*args))
    monkeypatch.setattr(quantization, "_kernel_works", works)
    model, x = nn.Sequential(random_layer()), torch.randn(2, 128)
    expected = model(x)
    quantize(model, scheme, lambda name: "cpu")
    assert relative_error(model(x), expected) < 0.1


def test_layers_that_the_kernels_cannot_take():
    model = nn.Sequential(nn.Linear(48, 64), nn.Linear(64, 50), nn.Linear(64, 1), nn.Linear(64, 64))
    quantize(model, None)
    assert {type(layer) for layer in model} == {nn.Linear}
    quantize(model, "int4")
    assert [type(layer) for layer in model] == [nn.Linear, Int8Linear, nn.Linear, CpuInt4Linear]


@pytest.mark.parametrize(
    ("stored", "wanted", "message"),
    [
        (
            "gptq",
            None,
            "reads with gptqmodel and optimum. Install Fleetserve with its `gptq` extra",
        ),
        ("awq", "awq", "reads with gptqmodel. Install"),
        ("gptq", "int8", "is gptq already, and cannot become int8"),
        (None, "awq", "awq needs a checkpoint quantised that way"),
        (None, "q8_0", "int8 or int4, not to q8_0"),
    ],
)
def test_refusals_name_the_cause(tmp_path, monkeypatch, stored, wanted, message):
    monkeypatch.setattr(descriptor, "find_spec", lambda name: None)
    tiny_model("llama").save_pretrained(tmp_path)
    if stored:
        config = json.loads((tmp_path / "config.json").read_text())
        config["quantization_config"] = {"quant_method": stored, "bits": 4}
        (tmp_path / "config.json").write_text(json.dumps(config))
    spec = ChatSpec(source=str(tmp_path), quantization=wanted)
    with pytest.raises(LoadError, match=message):
        load_pretrained(AutoModelForCausalLM, tmp_path, spec, cpu_share())
