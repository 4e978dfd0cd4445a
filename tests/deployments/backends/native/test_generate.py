"""The native GPT on Hugging Face GPT-2 checkpoints, against plain transformers."""

import asyncio
from contextlib import closing

import pytest
import torch

from deployments.backends.native import generate as native
from deployments.backends.native.checkpoints import describe_gpt, read_checkpoint
from deployments.engine.interfaces import Chunk, Job
from deployments.errors import LoadError
from deployments.executors.checkpoint import Checkpoint, TensorReader
from deployments.executors.compiled import CompiledExecutor
from deployments.executors.packed_linear import new_packer
from deployments.executors.runner import PagedRunner
from deployments.protocol.messages import Sampling, merge
from deployments.protocol.specs import GptSpec
from tests.support.models import (
    GPT2,
    cpu_share,
    hub_tokenizer,
    plain_greedy,
    plain_logits,
    plain_model,
    tiny_model,
)
from tests.support.runner_suite import KV_TOKENS, random_tokens

STORY = (
    "The old lighthouse keeper climbed the stairs every night at nine, counted the ships in the "
    "bay, and wrote their names in a small green book that nobody else had ever been able to read"
)


def save_gpt2(folder, **settings):
    model = tiny_model("gpt2", **settings)
    for weight in model.parameters():
        if weight.ndim == 1:  # biases and norms start as constants, which hides a mix-up
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="200KB")
    return model


def open_runner(folder, dtype=torch.float32):
    files = read_checkpoint(sorted(folder.glob("*.safetensors")))
    checkpoint = Checkpoint(describe_gpt(files), TensorReader(files.tensors, "a test"), dtype)
    return PagedRunner(CompiledExecutor(checkpoint, new_packer(dtype)), 128, KV_TOKENS, "cpu")


@pytest.mark.parametrize(
    ("settings", "dtype", "tolerance"),
    [
        ({"activation_function": "gelu", "layer_norm_epsilon": 0.01}, torch.float32, 2e-5),
        ({"tie_word_embeddings": False, "n_inner": 96}, torch.float32, 2e-5),
        ({}, torch.bfloat16, 0.1),
    ],
)
def test_variants_of_gpt2(tmp_path, settings, dtype, tolerance):
    text = random_tokens(0, 20)
    expected = plain_logits(save_gpt2(tmp_path, **settings), text)
    logits = open_runner(tmp_path, dtype).forward([Chunk(0, 0, text, 20)])
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"activation_function": "relu"},
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
    ],
)
def test_a_variant_that_would_differ_is_refused(tmp_path, settings):
    save_gpt2(tmp_path, **settings)
    with pytest.raises(LoadError, match=f"config.json sets {next(iter(settings))}"):
        open_runner(tmp_path)


@pytest.mark.slow
async def test_real_gpt2_is_greedy_like_transformers_alone_and_in_a_batch():
    tokenizer, plain = hub_tokenizer(GPT2), plain_model(GPT2)
    story = tokenizer.encode(STORY)
    prompts = [story[index % 5 :][: 1 + 2 * index] for index in range(16)]
    expected = [plain_greedy(plain, prompt, 6) for prompt in prompts]
    loaded = native.load(GptSpec(source=GPT2), cpu_share("native"))
    assert loaded.info == {
        "n_layer": 12,
        "n_head": 12,
        "n_embd": 768,
        "block_size": 1024,
        "parameters": plain.num_parameters(),
        "kernels": "cpu",
        "execution": {"layers": "c", "products": "c", "attention": "c", "dtype": "float32"},
        "batches": True,
    }

    async def reply(prompt):
        job = Job(prompt, 6, Sampling(temperature=0), loaded.tokenizer.eos_ids)
        whole = merge([delta async for delta in loaded.engine.generate(job)])
        assert whole.text == tokenizer.decode(whole.token_ids, skip_special_tokens=True)
        return list(whole.token_ids)

    with closing(loaded.engine):
        assert await reply(prompts[-1]) == expected[-1]
        assert await asyncio.gather(*map(reply, prompts)) == expected
