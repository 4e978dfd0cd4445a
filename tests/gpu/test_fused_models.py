"""Whole tiny models on all the fused kernels, against transformers and peft."""

import pytest
import torch
from transformers import AutoModel

from deployments.adapters.base import AdapterBase
from deployments.backends.hf.described import from_modules
from deployments.engine.interfaces import Chunk
from deployments.engine.sequence_input import SequenceInput
from deployments.executors.eager import TorchExecutor
from deployments.protocol.specs import Share
from deployments.scoring.inputs import Encoded
from tests.gpu.device import DEVICE, ON_GPU
from tests.support.families import DECODERS, ENCODERS, WINDOW, tiny
from tests.support.models import plain_logits
from tests.support.planning import spec
from tests.support.runner_suite import random_tokens

pytest.importorskip("triton")
from deployments.executors import adapter_check, fusion, triton_pooled
from deployments.executors.triton_runner import TritonRunner

INTERPRETABLE = True
SHARE = Share("transformers", DEVICE, "float32", 64, 4, 256)
UNLIKE = ["qwen3", "phi3", "gemma2", "gemma4", "gpt-oss", "qwen3.5", "gpt2"]
TEXTS = [random_tokens(slot, length) for slot, length in enumerate((WINDOW + 8, 3, 20))]


def assert_close(found, expected):
    torch.testing.assert_close(found.cpu(), expected, atol=1e-3 if ON_GPU else 2e-4, rtol=0)


def fused(model):
    executor = TorchExecutor(from_modules(model, "lm", SHARE), DEVICE, slots=4)
    assert not fusion.fuse_layers(executor, lambda: None, SHARE)
    return executor, TritonRunner(executor, model.config.vocab_size, 256, DEVICE, 4, 64)


@pytest.mark.parametrize("name", DECODERS if ON_GPU else UNLIKE)
def test_a_decoder_gives_transformers_logits(name):
    model, (first, _, second) = tiny(name), TEXTS
    _, runner = fused(model)
    prompt = runner.forward([Chunk(0, 0, first[:-1], len(first) - 1)])
    mixed = runner.forward([Chunk(0, len(first) - 1, first[-1:], 1), Chunk(1, 0, second, 2)])
    expected = plain_logits(model, first), plain_logits(model, second)[-2:]
    assert_close(torch.cat([prompt, mixed]), torch.cat(expected))


def test_adapters_that_load_after_the_capture_share_its_graphs(tmp_path):
    save_lora = pytest.importorskip("tests.support.adapters").save_lora  # it needs peft
    base = tiny("qwen3", num_hidden_layers=1)
    executor, runner = fused(base)
    assert adapter_check.low_rank_fault(executor) is None
    runner.gathers_adapters = True
    runner.capture(4 if ON_GPU else 2)

    def load(name, **settings):
        reference = save_lora(base, tmp_path / name, **settings)
        lora = AdapterBase(spec("tiny"), executor.description).read(tmp_path / name)
        return SequenceInput(adapter=executor.load_adapter(lora)), reference

    models = [
        load("all"),
        load("some", seed=1, r=20, target_modules=["v_proj", "up_proj"]),
        (None, base),
        load("head", seed=2, target_modules=["lm_head", "q_proj"]),  # which the kernel leaves out
    ]
    assert [given.adapter.directory is None for given, _ in models if given] == [False, False, True]
    text, done = TEXTS[0], [0] * 4
    for sizes in ({0: 5, 2: 2, 1: 18}, {1: 1, 0: 1}, {2: 1, 0: 1}, {2: 1}, {0: 1, 3: 2}):
        chunks, expected = [], []
        for slot, size in sizes.items():
            (given, reference), start = models[slot], done[slot]
            done[slot] += size
            chunks.append(Chunk(slot, start, text[start : done[slot]], 1, given))
            expected.append(plain_logits(reference, text[: done[slot]])[-1])
        assert_close(runner.forward(chunks), torch.stack(expected))


@pytest.mark.parametrize("name", [*ENCODERS, "qwen3"] if ON_GPU else ["mpnet", "modernbert"])
def test_unpadded_texts_give_transformers_states(monkeypatch, name):
    if not ON_GPU:  # the interpreter is slow, so of the four checks at load it runs only the first
        monkeypatch.setattr("deployments.executors.verify.LONG_TOKENS", 2)
        unchecked = lambda model, _, share: fusion.fuse_layers(model, lambda: None, share)  # noqa: E731
        monkeypatch.setattr(triton_pooled, "fuse_layers", unchecked)
    model = tiny(name, AutoModel, num_hidden_layers=2)
    executor = TorchExecutor(from_modules(model, "none", SHARE), DEVICE)
    pooled, lost = triton_pooled.checked_model(executor, SHARE)
    assert lost is None
    texts = [random_tokens(0, 130), TEXTS[1]]
    expected = [model(torch.tensor([ids])).last_hidden_state[0] for ids in texts]
    assert_close(pooled.states([*map(Encoded, texts)]), torch.cat(expected))
