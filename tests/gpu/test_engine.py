"""The sampler, and a model loaded as a replica loads it: its replies and its memory."""

import asyncio
import gc
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.gpu import random_model
from deployments.backends.loading import load_model
from deployments.engine.interfaces import Job
from deployments.engine.penalties import Penalties
from deployments.engine.sampler import Picks, Row, draw
from deployments.protocol.budgets import CUDA_CONTEXT_BYTES
from deployments.protocol.messages import Sampling, merge
from deployments.protocol.specs import ChatSpec, Share
from deployments.sizing.shares import standalone_share
from tests.gpu.device import DEVICE, ON_GPU
from tests.support.models import plain_greedy, tiny_model
from tests.support.runner_suite import random_tokens
from tests.support.tiny_tokenizers import VOCAB_SIZE, save_byte_level

INTERPRETABLE = True
GREEDY = Sampling(temperature=0)


def test_the_sampler_picks_what_it_picks_on_the_cpu():
    logits = 3 * torch.randn(6, 4000, generator=torch.Generator().manual_seed(0))
    penalised = Sampling(temperature=0, repetition_penalty=5.0, frequency_penalty=1.0)
    prompt = logits[3].topk(3).indices.tolist()
    adjustment = Penalties(Job(prompt[:1], 9, penalised), np.empty(0, np.int64)).at(prompt, [])
    rows = [
        Row(0, top=3),
        Row(1, Sampling(top_k=20), draw(0, 1)),
        Row(2, Sampling(temperature=0.7, top_p=0.9, min_p=0.01), draw(0, 2), top=0),
        Row(3, penalised, adjustment=adjustment),
        Row(5, Sampling(), draw(0, 5), mask=bytes([0b1010] * 500)),
    ]
    picks = Picks(logits.to(DEVICE, copy=True), rows).read()
    expected = Picks(logits, rows).read()
    assert [pick.token for pick in picks] == [pick.token for pick in expected]
    assert picks[0].logprob == pytest.approx(expected[0].logprob, abs=1e-4)
    assert dict(picks[0].top) == pytest.approx(dict(expected[0].top), abs=1e-4)


@contextmanager
def loaded(folder, num_gpus=1, **settings):
    save_byte_level(folder)
    spec = ChatSpec(source=str(folder), backend="transformers", device=DEVICE, **settings)
    share = replace(standalone_share(spec), num_gpus=num_gpus)
    model = load_model(spec, [share]).model
    with closing(model.engine):
        yield model, share


async def run_all(model, jobs):
    async def reply(job):
        return list(merge([delta async for delta in model.engine.generate(job)]).token_ids)

    return await asyncio.gather(*map(reply, jobs))


@pytest.mark.parametrize(("kernels", "running"), [("auto", "triton"), ("plain", "plain")])
async def test_concurrent_replies_equal_generate(tmp_path, kernels, running):
    reference = tiny_model("llama", vocab_size=VOCAB_SIZE, eos_token_id=None)
    reference.save_pretrained(tmp_path)
    opening = random_tokens(0, 40)  # shared, and repeated so that there are drafts
    prompts = [opening * (1 + i % 3) + random_tokens(i, 1 + 5 * i) for i in range(12)]
    with loaded(tmp_path, dtype="float32", kernels=kernels, max_concurrency=8) as (model, _):
        assert model.info.kernels == running or not ON_GPU, model.info.kernels_reason
        replies = await run_all(model, [Job(prompt, 16, GREEDY) for prompt in prompts])
    assert replies == [plain_greedy(reference, prompt, 16) for prompt in prompts]


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_replica_cannot_take_more_than_its_fraction(tmp_path):
    tiny_model("llama", vocab_size=VOCAB_SIZE).save_pretrained(tmp_path)
    total_bytes = torch.cuda.get_device_properties(0).total_memory
    gc.collect()
    torch.cuda.empty_cache()
    try:
        with loaded(tmp_path, num_gpus=0.3), pytest.raises(torch.OutOfMemoryError):
            torch.empty(int(0.3 * total_bytes), dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("kernels", ["auto", "plain"])
async def test_the_busiest_steps_stay_within_the_estimate(tmp_path, kernels, capsys):
    shape, context = ("0.6B", 2048) if ON_GPU else ("tiny", 64)
    random_model(shape, Share("transformers", DEVICE, "float16", 1, 1, 1)).save_pretrained(tmp_path)
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    before_bytes = torch.cuda.memory_reserved()
    settings = {"kernels": kernels, "max_context": context, "max_concurrency": 16}
    with loaded(tmp_path, **settings) as (model, share):
        sampling = Sampling(top_p=0.9, seed=0)
        jobs = [Job(random_tokens(i, context - 8), 8, sampling, logprobs=5) for i in range(16)]
        jobs[0] = replace(jobs[0], prompt_logprobs=True)
        assert all(len(reply) == 8 for reply in await run_all(model, jobs))
    used_bytes = torch.cuda.max_memory_reserved() - before_bytes + CUDA_CONTEXT_BYTES
    with capsys.disabled():
        print(f"\nkernels: {kernels} took {used_bytes / share.memory_bytes:.0%} of the estimate")
    assert used_bytes <= share.memory_bytes
