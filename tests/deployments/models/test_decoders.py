"""Each described decoder equals plain transformers in float32, on both executors."""

from functools import cache, partial

import pytest
import torch

from deployments.engine.interfaces import Chunk
from deployments.engine.sequence_input import Embedded, SequenceInput
from tests.support.families import DECODERS, served, tiny
from tests.support.models import cpu_share, plain_logits
from tests.support.runner_suite import KV_TOKENS, RunnerSuite, free_all, random_tokens

KERNELS = {"c": "auto", "torch": "plain"}
model_of = cache(tiny)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def save(name):
        model_of(name).save_pretrained(folder := tmp_path_factory.mktemp(name))
        return folder

    return save


class TestDescribed(RunnerSuite):
    """The suite's texts are longer than any window, and it cuts, batches and shares them."""

    @pytest.fixture(scope="class", params=DECODERS)
    @staticmethod
    def name(request):
        return request.param

    @pytest.fixture(scope="class", params=KERNELS)
    @staticmethod
    def runner(request, name, folder_of):
        share = cpu_share(
            max_context=KV_TOKENS, kv_tokens=KV_TOKENS, kernels=KERNELS[request.param]
        )
        loaded = served(folder_of(name), share)
        assert loaded.execution.layers == request.param, loaded.execution.reasons
        return loaded.runner

    @pytest.fixture(scope="class")
    @staticmethod
    def reference(name):
        logits = cache(partial(plain_logits, model_of(name)))
        return lambda text: logits(tuple(text))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", DECODERS)
def test_a_token_has_the_same_bits_in_any_step(folder_of, name, dtype):
    loaded = served(folder_of(name), cpu_share(dtype=dtype, max_context=256))
    assert loaded.execution.layers == "c", loaded.execution.reasons
    runner, text = loaded.runner, random_tokens(0, 150)
    whole = runner.forward([Chunk(0, 0, text, 150)])
    free_all(runner)
    parts, start = [], 0
    for size in (1, 70, 3, 55, 20, 1):
        mate = Chunk(2, 0, random_tokens(size, 100 - size), 0)
        parts.append(runner.forward([mate, Chunk(1, start, text[start : start + size], size)]))
        start += size
    assert torch.cat(parts).equal(whole)
    error = (whole - (expected := plain_logits(model_of(name), text))).norm(dim=1)
    assert (error / expected.norm(dim=1)).median() < {"bfloat16": 0.1}.get(dtype, 0.02)


@pytest.mark.parametrize("kernels", KERNELS.values())
def test_longrope_takes_the_long_factors_once_a_sequence_is_long(tmp_path, kernels):
    model = tiny("phi3", original_max_position_embeddings=16)
    model.save_pretrained(tmp_path)
    loaded, text = served(tmp_path, cpu_share(kernels=kernels)), random_tokens(0, 20)
    assert loaded.execution.is_described
    loaded.runner.forward([Chunk(0, 0, text[:14], 0)])
    for end in range(15, 21):
        chunks = [Chunk(0, end - 1, text[end - 1 : end], 1), Chunk(1, 0, text[:5], 1)]
        expected = torch.stack([plain_logits(model, text[:n])[-1] for n in (end, 5)])
        torch.testing.assert_close(loaded.runner.forward(chunks), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kernels", KERNELS.values())
def test_embedded_vectors_take_the_place_of_tokens_across_chunks(folder_of, kernels):
    model, runner = model_of("qwen3"), served(folder_of("qwen3"), cpu_share(kernels=kernels)).runner
    text, vectors = random_tokens(0, 20), torch.randn(8, 64)
    given = SequenceInput("", [Embedded([range(6, 14)], b"key", None)], {b"key": vectors[None]})
    runner.forward([Chunk(0, 0, text[:9], 0, given)])
    found = runner.forward([Chunk(1, 0, text, 0), Chunk(0, 9, text[9:], 11, given)])
    inputs = model.get_input_embeddings()(torch.tensor(text))
    inputs[6:14] = vectors
    expected = model(inputs_embeds=inputs[None]).logits[0, 9:]
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
