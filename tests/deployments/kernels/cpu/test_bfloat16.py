"""`dtype: bfloat16` on the CPU kernels, with widened weights and with dot products."""

import gc
import platform
import subprocess
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from deployments.engine.interfaces import Chunk
from deployments.executors import packed_linear
from deployments.executors.packed_linear import Packer, new_packer
from deployments.executors.weights import Weights
from deployments.kernels.cpu import build
from tests.support.families import described, on_modules, served, tiny
from tests.support.kernels import needs_kernels
from tests.support.models import SMOL, cpu_share, hub_tokenizer, plain_logits, plain_model
from tests.support.runner_suite import random_tokens

pytestmark = [needs_kernels, pytest.mark.slow]

SHARE = cpu_share(dtype="bfloat16")
STAND_IN = Path(__file__).with_name("dot_pairs_stand_in.h")


@pytest.fixture(scope="module")
def stand_in():
    return build.build_kernels(["-O1", "-include", str(STAND_IN)])


@pytest.fixture(params=["this processor", "stand-in"])
def kernels(request, monkeypatch):
    if request.param == "stand-in":
        library = request.getfixturevalue("stand_in")
        monkeypatch.setattr(packed_linear, "load_kernels", lambda: library)
        assert new_packer(torch.bfloat16).dot_products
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
    layer = Packer(stand_in, dot_products=True).pack(Weights.of_floats(weight, bias))
    assert error(layer(x), x.bfloat16().double() @ weight.double().T + bias) < 1e-6
    for rows in range(14):
        assert torch.equal(layer(x[:rows]), layer(x)[:rows])


def test_float32_never_uses_dot_products(stand_in):
    weight = torch.randn(32, 32).bfloat16().float()
    assert Packer(stand_in, dot_products=True).pack(Weights.of_floats(weight)).format == "BF16"


def test_dot_products_that_fail_their_check_give_way_to_widening(stand_in, monkeypatch, caplog):
    faulty = type("Kernels", (), {"__getattr__": lambda _, key: getattr(stand_in, key)})()

    def linear(weights, x, room, y, *more):
        stand_in.linear(weights, x, room, y, *more)
        if weights.format == stand_in.BF16_DOT:
            build.ffi.memmove(y, bytes(4 * weights.outputs), 4 * weights.outputs)

    faulty.linear = linear
    monkeypatch.setattr(packed_linear, "load_kernels", lambda: faulty)
    model = torch.nn.Sequential(torch.nn.Linear(32, 32, dtype=torch.bfloat16))
    assert packed_linear.pack_model(model, torch.bfloat16)
    assert model[0].format == "BF16"
    assert "BF16_DOT products were off" in caplog.text


def bfloat16_runner(name, **settings):
    loaded = described(tiny(name, **settings), SHARE)
    assert loaded.execution.layers == "c", loaded.execution.reasons
    return loaded.runner


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2"])
def test_a_decoder_is_close_to_float32_and_caches_in_bfloat16(kernels, name):
    runner, text = bfloat16_runner(name), random_tokens(0, 200)
    assert error(runner.forward([Chunk(0, 0, text, 200)]), plain_logits(tiny(name), text)) < 0.02
    assert {each.dtype for each in runner.pool.stored(0)} == {torch.bfloat16}


@pytest.mark.parametrize(
    "settings", [{"head_dim": 64, "sliding_window": None}, {"sliding_window": 70}]
)
def test_logits_are_the_same_to_the_bit_in_any_chunks_and_beside_any_others(kernels, settings):
    runner, text = bfloat16_runner("mistral", **settings), random_tokens(0, 200)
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


@pytest.mark.parametrize("name", ["llama", "qwen3.5-moe", "gemma4-moe"])
def test_logits_are_the_same_to_the_bit_on_any_number_of_threads(kernels, name):
    runner, found = bfloat16_runner(name), []
    for threads in (1, 2, 3, 7):  # with 200 rows, up to four have rows of their own
        torch.set_num_threads(threads)
        chunks = [Chunk(0, 0, random_tokens(0, 200), 200), Chunk(1, 0, [5], 1)]
        found.append(torch.cat([runner.forward([chunk]) for chunk in chunks]))
    assert all(torch.equal(each, found[0]) for each in found)


def test_smollm2_loses_under_a_hundredth_in_perplexity():
    text = " ".join((Path(__file__).parents[4] / "LICENSE").read_text().split())
    ids = hub_tokenizer(SMOL).encode(text[:1000])[:128]
    runner = served(SMOL, SHARE).runner
    both = runner.forward([Chunk(0, 0, ids, 128)]), plain_logits(plain_model(SMOL), ids)
    ours, exact = (cross_entropy(each[:-1], torch.tensor(ids[1:])).exp() for each in both)
    assert abs(ours / exact - 1) < 0.01


@pytest.mark.parametrize("is_described", [True, False])
def test_loading_lets_go_of_the_mapped_checkpoint(tmp_path, is_described):
    tiny("llama").bfloat16().save_pretrained(tmp_path)
    if is_described:
        loaded = served(tmp_path, SHARE)
    else:
        loaded = on_modules(
            AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16), SHARE
        )
    gc.collect()
    assert loaded.execution.products == "c"
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
