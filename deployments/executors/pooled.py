"""The pooled task on an executor: whole texts in, with no padding, and states or labels out.

Embedding, reranking and classifying differ only in which rows they read, and in the head.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from deployments.executors.batch import Batch, whole_batch
from deployments.executors.checkpoint import Checkpoint
from deployments.executors.executor import Executor
from deployments.executors.torch_layers import ACTIVATIONS, TorchNorm
from deployments.executors.weight_memory import Held
from deployments.executors.weights import Weights
from deployments.models.description import Classifier, Matrix
from deployments.scoring.inputs import Encoded, join

Rows = Literal["all", "first", "last"]


class PooledModel:
    def __init__(self, executor: Executor, place: Callable[[Batch], Batch] | None = None) -> None:
        """`place` takes a batch to the executor's device, if that is not the CPU."""
        self._executor, self._place = executor, place
        self._padding_id = executor.description.embedding.padding_id

    def held(self) -> Iterable[Held]:
        return self._executor.held()

    @torch.inference_mode()
    def states(
        self, texts: Sequence[Encoded], rows: Rows = "all", pad_id: int | None = None
    ) -> Tensor:
        """float32 [wanted rows, width]. A text's last row is its last that is not `pad_id`."""
        ids, lengths, segment_ids = join(texts)
        starts, wanted = lengths.cumsum() - lengths, None
        if rows == "first":
            wanted = starts
        elif rows == "last":
            candidates = np.where(ids != pad_id, np.arange(len(ids)), 0)
            wanted = np.maximum(np.maximum.reduceat(candidates, starts), starts)
        batch = whole_batch(ids, lengths, wanted, segment_ids, self._padding_id)
        return self._executor.hidden(self._place(batch) if self._place else batch).float()


@dataclass(frozen=True)
class LabelHead:
    """In float32, on the CPU: scores in 16 bits would often tie."""

    pooling: Literal["first", "last", "mean"]
    layers: Sequence[Callable[[Tensor], Tensor]]

    @classmethod
    def of(cls, classifier: Classifier, checkpoint: Checkpoint) -> Self:
        layers = []
        for dense in classifier.layers:
            layers.append(_linear(checkpoint.stored(dense.matrix)))
            layers += [ACTIVATIONS[dense.activation]] if dense.activation else []
            layers += [TorchNorm(dense.norm, checkpoint)] if dense.norm else []
        return cls(classifier.pooling, layers)

    @classmethod
    def of_tokens(cls, lm_head: Matrix, ids: Sequence[int], checkpoint: Checkpoint) -> Self:
        """The logits of a few tokens, as the next one."""
        layers = [_linear(checkpoint.stored(lm_head)[torch.tensor(ids)])]
        if cap := checkpoint.description.logit_softcap:
            layers.append(lambda logits: (logits / cap).tanh() * cap)
        return cls("last", layers)

    @torch.inference_mode()
    def logits(self, model: PooledModel, texts: Sequence[Encoded], pad_id: int | None) -> Tensor:
        """[texts, labels]"""
        if self.pooling == "mean":
            by_text = model.states(texts).split([len(text.ids) for text in texts])
            x = torch.stack([each.mean(0) for each in by_text])
        else:
            x = model.states(texts, self.pooling, pad_id)
        x = x.cpu()
        for layer in self.layers:
            x = layer(x)
        return x


def _linear(weights: Weights) -> Callable[[Tensor], Tensor]:
    bias = None if weights.bias is None else weights.bias.to(torch.float32, copy=True)
    return partial(F.linear, weight=weights.floats().to(torch.float32, copy=True), bias=bias)
