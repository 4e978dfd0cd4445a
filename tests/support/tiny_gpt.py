"""A tiny native GPT with random weights. It needs neither transformers nor a download."""

import copy

import torch
from deployments.backends.native.gpt import Gpt, GptConfig

from deployments.engine.interfaces import Chunk
from deployments.executors.runner import PagedRunner
from deployments.protocol.specs import Share
from tests.support.runner_suite import KV_TOKENS, SLOTS

VOCAB_SIZE = 128


def tiny_gpt(layers=2):
    torch.manual_seed(0)
    config = GptConfig(VOCAB_SIZE, KV_TOKENS, layers, 1, 32, 64, "tanh", 1e-5)
    return Gpt(config).eval().requires_grad_(False)


def gpt_share(device, kernels="auto"):
    return Share("native", device, "float32", KV_TOKENS, SLOTS, KV_TOKENS, kernels=kernels)


def gpt_reference(model):
    """A function from token ids to their logits, in one pass of plain torch on the CPU."""
    runner = PagedRunner(copy.deepcopy(model).cpu(), VOCAB_SIZE, KV_TOKENS, "cpu", "plain")
    return lambda ids: runner.forward([Chunk(0, 0, ids, len(ids))])
