import asyncio
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch

from deployments.backends.hf import recurrent
from deployments.backends.hf.generate import load
from deployments.engine.interfaces import Chunk, Job
from deployments.protocol.messages import Sampling, merge
from deployments.sizing.model_shape import from_config
from deployments.sizing.shares import expected_info
from tests.deployments.backends.hf.architectures import (
    ARCHITECTURES,
    ATTENTION,
    LONGROPE,
    UNBATCHED,
    tiny,
)
from tests.support.families import on_modules
from tests.support.models import cpu_share, plain_greedy, plain_logits, tiny_model
from tests.support.planning import spec
from tests.support.runner_suite import KV_TOKENS, RunnerSuite, random_tokens
from tests.support.tiny_tokenizers import save_byte_level

SHARE = cpu_share(max_context=KV_TOKENS, kv_tokens=KV_TOKENS)
SLOW = {"qwen3-next", "nemotron-h", "granite-hybrid", "falcon-h1", "bamba", "jamba", "mamba"}
NAMES = [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in ARCHITECTURES]


class TestTransformersRunner(RunnerSuite):
    @pytest.fixture(scope="class", params=NAMES)
    @staticmethod
    def name(request):
        return request.param

    @pytest.fixture(scope="class")
    @staticmethod
    def choice(name):
        return on_modules(tiny(name), SHARE)

    @pytest.fixture(scope="class")
    @staticmethod
    def runner(choice):
        return choice.runner

    @pytest.fixture(scope="class")
    @staticmethod
    def model(name):
        return tiny(name)

    @pytest.fixture(scope="class")
    @staticmethod
    def reference(model):
        return partial(plain_logits, model)

    def test_batches_where_that_is_exact_and_as_planned(self, name, choice, model):
        assert (choice.batching_obstacle is None) == (name not in UNBATCHED), (
            choice.batching_obstacle
        )
        assert choice.runner.rewinds == (name in ATTENTION)
        shape = replace(from_config(model.config.to_dict()), description=None)
        planned = expected_info(spec(name), shape, SHARE)
        assert planned.batches == (not choice.batching_obstacle)
        assert planned.execution == choice.execution.info()["execution"]

    def test_greedy_replies_in_one_batch_equal_generate(self, runner, model):
        texts = [random_tokens(40, 15), random_tokens(41, 4)]
        replies = [plain_greedy(model, text, 6) for text in texts]
        chunks = [Chunk(slot, 0, text, 1) for slot, text in enumerate(texts)]
        for expected in zip(*replies, strict=False):
            assert tuple(runner.forward(chunks).argmax(-1).tolist()) == expected
            chunks = [
                Chunk(chunk.slot, chunk.start + len(chunk.tokens), [token], 1)
                for chunk, token in zip(chunks, expected, strict=True)
            ]


@pytest.mark.parametrize("name", ["lfm2", "qwen3.5", "mamba"])
def test_a_snapshot_continues_apart_from_its_source(name):
    runner, model = on_modules(tiny(name), SHARE).runner, tiny(name)
    opening, endings = random_tokens(0, 9), [random_tokens(1, 5), random_tokens(2, 5)]
    last_slot = SHARE.max_concurrency + runner.cache_slots - 1
    for _ in range(2):
        runner.forward([Chunk(0, 0, opening, 0)])
        runner.fork(0, last_slot, 9)
        for slot, ending in zip((0, last_slot), endings, strict=True):
            logits = runner.forward([Chunk(slot, 9, ending, 5)])
            expected = plain_logits(model, opening + ending)[9:]
            torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
        runner.release()
        runner.restore()


def test_all_decodes_pass_through_a_recurrent_layer_together():
    model = tiny("lfm2")
    runner, shapes = on_modules(model, SHARE).runner, []
    runner.forward([Chunk(slot, 0, [5, 6], 0) for slot in range(6)])
    projection = model.model.layers[0].conv.in_proj
    projection.register_forward_hook(lambda _, x, __: shapes.append(x[0].shape[:2]))
    runner.forward([Chunk(6, 0, [5, 6, 7], 1), *(Chunk(slot, 2, [7], 1) for slot in range(6))])
    assert sorted(shapes) == [(1, 3), (6, 1)]


def test_a_hybrid_that_fails_its_trial_gets_its_own_layers_back(monkeypatch):
    monkeypatch.setattr(recurrent._States, "update_conv_state", lambda *_, **__: 1 / 0)
    choice, text = on_modules(tiny("lfm2"), SHARE), random_tokens(0, 9)
    assert choice.batching_obstacle == "division by zero"
    logits = choice.runner.forward([Chunk(0, 0, text, 9)])
    torch.testing.assert_close(logits, plain_logits(tiny("lfm2"), text), atol=2e-4, rtol=0)


def test_longrope_past_its_threshold_equals_a_plain_pass_of_the_same_length():
    build = partial(
        tiny_model, "phi3", original_max_position_embeddings=16, rope_parameters=dict(LONGROPE)
    )
    runner, model = on_modules(build(), cpu_share()).runner, build()
    text = random_tokens(0, 20)
    runner.forward([Chunk(0, 0, text[:14], 0)])
    for end in range(15, 21):
        logits = runner.forward([Chunk(0, end - 1, text[end - 1 : end], 1)])
        torch.testing.assert_close(
            logits[0], plain_logits(model, text[:end])[-1], atol=2e-4, rtol=0
        )


@pytest.mark.parametrize("name", ["lfm2", "qwen3.5"])
async def test_conversations_on_a_hybrid_reuse_their_states(tmp_path, name):
    """As most templates do, the second turn rewrites the first prompt's end, and its reply."""
    model = tiny(name)
    model.generation_config.eos_token_id = None
    model.save_pretrained(tmp_path)
    save_byte_level(tmp_path)
    loaded = load(spec(tmp_path), cpu_share(max_concurrency=4))

    async def reply(prompt):
        job = Job(prompt, 6, Sampling(temperature=0))
        delta = merge([each async for each in loaded.engine.generate(job)])
        assert list(delta.token_ids) == plain_greedy(model, prompt, 6)
        return delta

    async def converse(seed):
        first = random_tokens(seed, 70)
        await reply(first)
        return await reply(first[:-3] + random_tokens(seed + 10, 20))

    with closing(loaded.engine):
        second_turns = await asyncio.gather(*map(converse, range(3)))
    assert loaded.info.batches
    assert all(delta.cached_tokens >= 50 for delta in second_turns)
