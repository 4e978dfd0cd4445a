"""A sleeping model holds next to none of the GPU, and wakes with graphs that compute the same."""

import gc

import pytest
import torch

from benchmarks.gpu import SHAPES, random_model
from deployments.engine.interfaces import Chunk, Job
from deployments.executors.fast_path import try_fast_path
from deployments.protocol.budgets import MIB
from deployments.protocol.specs import Share
from deployments.sleep.offload import HostOffload
from deployments.sleep.suspension import suspension_of
from tests.gpu.test_engine import GREEDY, loaded, run_all
from tests.support.runner_suite import random_tokens
from tests.support.tiny_gpt import ON_TRITON, VOCAB_SIZE, gpt_share, tiny_gpt

SMOLLM2_360M = {  # loaded, its block of weights has a gap that cuBLAS's workspace fits in
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "head_dim": 64,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}


def prefill_and_decode(runner):
    logits = [runner.forward([Chunk(slot, 0, [5, 6, 7 + slot], 1) for slot in (0, 1)]).clone()]
    logits.append(runner.forward([Chunk(slot, 3, [9], 1) for slot in (0, 1)]).clone())
    for slot in (0, 1):
        runner.free(slot)
    return torch.cat(logits).cpu()


def test_sleep_frees_the_weights_and_the_kv_and_a_wake_restores_them(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("deployments.sleep.offload._LEAST_BYTES", 1)  # the model is tiny
    model = tiny_gpt(device="cuda")
    weights_bytes = sum(each.nbytes for each in model.parameters())
    runner, report = try_fast_path(model, VOCAB_SIZE, gpt_share("cuda"), "tiny", ON_TRITON, model)
    assert report.attention == "triton"
    before, weights = prefill_and_decode(runner), HostOffload(model.held)
    for _ in range(2):
        awake_bytes = torch.cuda.memory_allocated()
        runner.release()
        weights.offload()
        assert awake_bytes - torch.cuda.memory_allocated() > weights_bytes
        elsewhere = torch.ones(awake_bytes, dtype=torch.uint8, device="cuda")  # moves the weights
        weights.restore()
        runner.restore()
        del elsewhere
        assert torch.equal(prefill_and_decode(runner), before)


@pytest.mark.parametrize("kernels", ["auto", "plain"])
async def test_a_model_that_transformers_loaded_gives_its_memory_back_to_the_driver(
    tmp_path, monkeypatch, kernels
):
    monkeypatch.setitem(SHAPES, "360M", SMOLLM2_360M)
    random_model("360M", Share("transformers", "cuda", "bfloat16", 1, 1, 1)).save_pretrained(
        tmp_path
    )
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    before_bytes, jobs = torch.cuda.memory_reserved(), [Job(random_tokens(0, 200), 8, GREEDY)]
    with loaded(tmp_path, max_context=2048, kernels=kernels) as (model, share):
        reply, suspension = await run_all(model, jobs), suspension_of(model, share)
        for _ in range(2):
            suspension.sleep()
            assert torch.cuda.memory_reserved() - before_bytes <= 32 * MIB
            suspension.wake()
            assert (await run_all(model, jobs), suspension.lost) == (reply, None)
