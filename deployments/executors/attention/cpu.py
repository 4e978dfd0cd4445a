"""Attention through the C kernel, which reads the pool in place. Other layers use plain torch."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from torch import Tensor

from deployments.executors.attention import AttentionOptions, BatchSequence
from deployments.executors.attention.plain import PlainAttention
from deployments.kernels.cpu.attention import FORMATS, Layout
from deployments.kernels.cpu.build import load_kernels
from deployments.models.description import MOST_HEAD_SIZE


class CpuAttention:
    def __init__(self, sequences: Sequence[BatchSequence]) -> None:
        self._sequences = sequences
        self._plain = PlainAttention(sequences)

    @cached_property
    def layout(self) -> Layout:
        return layout_of(self._sequences)

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
    ) -> Tensor:
        if _suits_kernel(query, keys, values, options) and (kernels := load_kernels()):
            own = options.scale, options.window, options.softcap, options.sinks, options.causal
            return self.layout.attend(kernels, query, keys, values, *own)
        return self._plain.attend(query, keys, values, options)


def layout_of(sequences: Sequence[BatchSequence]) -> Layout:
    horizons = None
    if any(each.both_ways for each in sequences):
        horizons = np.concatenate([each.horizons() for each in sequences])
    return Layout(((each.num_tokens, each.cells) for each in sequences), horizons)


def _suits_kernel(query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> bool:
    return (
        all(x.is_cpu and x.dtype in FORMATS for x in (query, keys, values))
        and (keys.shape, keys.dtype) == (values.shape, values.dtype)
        and keys.shape[2] <= MOST_HEAD_SIZE
        and not options.chunk
        and options.bias is None
    )
