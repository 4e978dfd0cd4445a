"""A tiny GPT with random weights on the torch executor. It needs no download."""

from functools import cache

import torch

from deployments.engine.interfaces import Chunk
from deployments.executors.checkpoint import Checkpoint, TensorReader
from deployments.executors.eager import TorchExecutor
from deployments.executors.runner import PagedRunner
from deployments.models.description import stored_shapes
from deployments.models.registry import describe
from deployments.protocol.specs import Share
from deployments.sizing.execution import Execution
from tests.support.runner_suite import KV_TOKENS, SLOTS

VOCAB_SIZE = 128
ON_TRITON = Execution("torch", "torch", "triton", "float32")


def tiny_gpt(layers=2, device="cpu"):
    """The same weights on every call."""
    sizes = {"vocab_size": VOCAB_SIZE, "n_positions": KV_TOKENS, "n_embd": 32, "n_inner": 64}
    config = {"model_type": "gpt2", "n_layer": layers, "n_head": 1, **sizes}
    description = describe(config).with_head("lm")
    torch.manual_seed(0)
    shapes = stored_shapes(description).items()
    tensors = {name: 0.2 * torch.randn(shape) + ("ln_" in name) for name, shape in shapes}
    checkpoint = Checkpoint(description, TensorReader(tensors, "a test"), torch.float32)
    return TorchExecutor(checkpoint, device)


def gpt_share(device, kernels="auto"):
    return Share("native", device, "float32", KV_TOKENS, SLOTS, KV_TOKENS, kernels=kernels)


@cache
def gpt_reference(layers=2):
    """A function from token ids to their logits, in one pass of plain torch on the CPU."""
    runner = PagedRunner(tiny_gpt(layers), VOCAB_SIZE, KV_TOKENS, "cpu", "plain")
    return lambda ids: runner.forward([Chunk(0, 0, ids, len(ids))])


def paths(execution):
    """As `/health` has them."""
    return execution.info()["kernels"], execution.info()["kernels_reason"]
