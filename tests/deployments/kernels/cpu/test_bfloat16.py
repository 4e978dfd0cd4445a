"""`dtype: bfloat16` on the CPU kernels, with widened weights and with dot products."""

import ctypes
import gc
import platform
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from deployments.backends.hf.fused_decoder import FusedDecoder
from deployments.backends.hf.fused_encoder import accelerate_encoder
from deployments.backends.native.fused_gpt import FusedGpt, accelerate_gpt
from deployments.kernels.cpu.abi import Format
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from deployments.backends.native.checkpoints import build_model, read_checkpoint
from deployments.engine.interfaces import Chunk
from deployments.executors import packed_linear
from deployments.executors.packed_linear import Packer, has_dot_products, pack_linears
from deployments.executors.quantization import quantize
from deployments.executors.runner import PagedRunner
from deployments.kernels.cpu import build
from tests.deployments.backends.native.test_generate import save_gpt2
from tests.deployments.kernels.cpu.test_kernels import disturbed, needs_kernels
from tests.support.models import (
    SMOL,
    TINY,
    cpu_share,
    fetch,
    hub_tokenizer,
    plain_logits,
    plain_model,
    tiny_model,
)
from tests.support.runner_suite import random_tokens

pytestmark = needs_kernels

SHARE = replace(cpu_share(), dtype="bfloat16")
STAND_IN = Path(__file__).with_name("dot_pairs_stand_in.h")


@pytest.fixture(scope="module")
def stand_in():
    return build.build_kernels(["-O1", "-include", str(STAND_IN)])


@pytest.fixture(params=["this processor", "stand-in"])
def kernels(request, monkeypatch):
    if request.param == "stand-in":
        library = request.getfixturevalue("stand_in")
        assert has_dot_products(library)
        monkeypatch.setattr(packed_linear, "load_kernels", lambda: library)
    return packed_linear.load_kernels()


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs gcc for x86-64")
def test_the_instruction_is_compiled_for_a_processor_that_has_it():
    source = Path(build.__file__).with_name("tile.c")
    command = [build.c_compiler(), "-O1", "-march=cooperlake", "-Werror", "-S", "-o-", source]
    assert b"vdpbf16ps" in subprocess.run(command, capture_output=True, check=True).stdout


@pytest.mark.parametrize("inputs", [7, 96])
def test_dot_products_round_the_input_and_nothing_else(stand_in, inputs):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(50, inputs).bfloat16(), torch.randn(50), torch.randn(30, inputs)
    layer = Packer(stand_in, dot_products=True).pack(weight, bias)
    assert error(layer(x), x.bfloat16().double() @ weight.double().T + bias) < 1e-6
    for rows in range(14):
        assert torch.equal(layer(x[:rows]), layer(x)[:rows])


def test_float32_never_uses_dot_products(stand_in):
    weight = torch.randn(32, 32).bfloat16().float()
    assert Packer(stand_in, dot_products=True).pack(weight, None).format is Format.BFLOAT16


def test_dot_products_that_fail_their_trial_give_way_to_widening(stand_in, monkeypatch, caplog):
    faulty = ctypes.CDLL(stand_in._name)

    def linear(weights, x, room, y, rows, threads):
        stand_in.linear(weights, x, room, y, rows, threads)
        if weights.format == Format.BFLOAT16_DOT:
            ctypes.memset(y, 0, 4 * weights.outputs)

    faulty.linear = linear
    monkeypatch.setattr(packed_linear, "load_kernels", lambda: faulty)
    model = torch.nn.Sequential(torch.nn.Linear(32, 32, dtype=torch.bfloat16))
    assert packed_linear.pack_model(model, SHARE) == ("cpu", None)
    assert model[0].format is Format.BFLOAT16
    assert "BFLOAT16_DOT products were off" in caplog.text


def bfloat16_model(family, **settings):
    """With the float32 logits of its weights."""
    model = disturbed(tiny_model(family, **settings).requires_grad_(False))
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())
    expected = plain_logits(model, random_tokens(0, 200))
    for weight in model.parameters():  # its rotary frequencies stay float32, as when it is loaded
        weight.data = weight.bfloat16()
    pack_linears(model)
    return model, expected


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3"])
def test_a_decoder_is_close_to_float32_and_caches_in_bfloat16(kernels, family):
    model, expected = bfloat16_model(family)
    runner = PagedRunner(FusedDecoder(model), 128, 200, "cpu")
    assert error(runner.forward([Chunk(0, 0, random_tokens(0, 200), 200)]), expected) < 0.02
    assert runner.pool.nbytes == 200 * 2 * 2 * 2 * model.model.layers[0].self_attn.head_dim * 2


@pytest.mark.parametrize("settings", [{"head_dim": 64}, {"sliding_window": 70}])
def test_logits_are_the_same_to_the_bit_in_any_chunks_and_beside_any_others(kernels, settings):
    model, _ = bfloat16_model("mistral", **settings)
    runner, text = PagedRunner(FusedDecoder(model), 128, 1024, "cpu"), random_tokens(0, 200)
    alone = runner.forward([Chunk(0, 0, text, 200)])
    found = []
    for start, end in [(0, 1), (1, 66), (66, 71), (71, 150)]:
        other = Chunk(2, 0, random_tokens(start, 30), 0)
        found.append(runner.forward([other, Chunk(1, start, text[start:end], end - start)]))
    assert torch.equal(torch.cat(found), alone[:150])

    lengths = [199, 130, 192, 150, 193]  # decodes that share a prefix, and read it together
    for slot, length in enumerate(lengths, 3):
        runner.fork(0, slot, length)
    branch = Chunk(1, 150, [text[150]], 1)
    decodes = [Chunk(slot, n, [text[n]], 1) for slot, n in enumerate(lengths, 3)]
    assert torch.equal(runner.forward([*decodes, branch]), alone[[*lengths, 150]])


def test_logits_are_the_same_to_the_bit_on_any_number_of_threads(kernels):
    model, _ = bfloat16_model("llama")
    found = []
    for threads in (1, 2, 3, 7):  # with 200 rows, up to four have rows of their own
        torch.set_num_threads(threads)
        runner = PagedRunner(FusedDecoder(model), 128, 256, "cpu")
        chunks = [Chunk(0, 0, random_tokens(0, 200), 200), Chunk(1, 0, [5], 1)]
        found.append(torch.cat([runner.forward([chunk]) for chunk in chunks]))
    assert all(torch.equal(each, found[0]) for each in found)


def test_the_native_gpt(kernels, tmp_path):
    text = random_tokens(0, 70)
    expected = plain_logits(save_gpt2(tmp_path), text)
    model = build_model(read_checkpoint(sorted(tmp_path.glob("*.safetensors"))), torch.bfloat16)
    forward, report = accelerate_gpt(model, SHARE, exact=False)
    assert isinstance(forward, FusedGpt) and report == ("cpu", None)
    found = PagedRunner(forward, 128, 70, "cpu").forward([Chunk(0, 0, text, 70)])
    assert error(found, expected) < 0.02


@torch.no_grad()
def test_the_encoder(kernels):
    torch.manual_seed(0)
    config = AutoConfig.for_model("bert", **TINY)
    model = disturbed(AutoModelForSequenceClassification.from_config(config).eval())
    ids = np.array(random_tokens(0, 100))
    expected = model.bert(torch.from_numpy(ids[None, 30:]))[0][0]
    encoder, report = accelerate_encoder(model.bfloat16(), SHARE)
    assert report == ("cpu", None)
    together = encoder.states(ids, np.array([30, 70]))
    assert error(together[30:], expected) < 0.02
    assert torch.equal(together[30:], encoder.states(ids[30:], np.array([70])))
    assert encoder.logits(ids, np.array([30, 70])).dtype is torch.float32


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["bert", "roberta"])
@torch.no_grad()
def test_a_quantised_classifier_keeps_its_head(family, dtype):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **TINY)
    model = AutoModelForSequenceClassification.from_config(config, dtype=dtype).eval()
    quantize(model, "int8")
    model.is_quantized, ids = True, np.arange(3, 23)
    expected = model(torch.from_numpy(ids[None])).logits.float()
    encoder, _ = accelerate_encoder(model, SHARE)
    torch.testing.assert_close(encoder.logits(ids, np.array([20])), expected, atol=0.05, rtol=0)


def test_smollm2_loses_under_a_hundredth_in_perplexity():
    text = " ".join((Path(__file__).parents[4] / "LICENSE").read_text().split())
    ids = hub_tokenizer(SMOL).encode(text[:1000])[:128]
    model = AutoModelForCausalLM.from_pretrained(fetch(SMOL), dtype=torch.bfloat16)
    pack_linears(model)
    runner = PagedRunner(FusedDecoder(model), model.config.vocab_size, 128, "cpu")
    both = runner.forward([Chunk(0, 0, ids, 128)]), plain_logits(plain_model(SMOL), ids)
    ours, exact = (cross_entropy(each[:-1], torch.tensor(ids[1:])).exp() for each in both)
    assert abs(ours / exact - 1) < 0.01


def test_packing_lets_go_of_the_mapped_checkpoint(tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    pack_linears(model)
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
