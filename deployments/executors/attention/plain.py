"""Attention in plain torch, for any device and dtype. It gathers a copy of each sequence's KV."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from deployments.engine.interfaces import Chunk
from deployments.executors.attention import AttentionOptions, BatchSequence
from deployments.executors.uploads import uploaded
from deployments.protocol.budgets import MAX_GATHERED_CELLS

_PADDING_ALLOWANCE = 512  # cells: reading this much padding costs less than another attention call
_MAX_SCORES = 1 << 23  # held at a time where SDPA cannot be used


class PlainAttention:
    def __init__(self, sequences: Sequence[BatchSequence]) -> None:
        self._sequences = sequences

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
    ) -> Tensor:
        if len(self._groups) == 1:
            return self._groups[0].attend(query, keys, values, options)
        out = query.new_empty(*query.shape[:2], values.shape[2])
        for group in self._groups:
            rows, _, _ = group.indexes(query.device)
            part = group.attend(query.index_select(0, rows), keys, values, options)
            out.index_copy_(0, rows, part)
        return out

    @cached_property
    def _groups(self) -> list["_Group"]:
        members = _group([(each.start, each.num_tokens) for each in self._sequences])
        return [_Group([self._sequences[i] for i in indexes]) for indexes in members]


class _Group:
    """Sequences that attend in one call: a prefill chunk, or decodes of similar lengths."""

    def __init__(self, sequences: Sequence[BatchSequence]) -> None:
        padded = np.empty((len(sequences), max(len(each.cells) for each in sequences)), np.int64)
        for line, each in zip(padded, sequences, strict=True):
            # The padding is a written cell: a masked NaN would still spoil the sum.
            line[: len(each.cells)], line[len(each.cells) :] = each.cells, each.cells[0]
        offsets = np.arange(sequences[0].num_tokens)
        rows = np.concatenate([each.rows.start + offsets for each in sequences])
        positions = np.stack([each.start + offsets for each in sequences])
        self._arrays = rows, positions, padded.ravel()
        first = sequences[0]  # a chunk of several tokens is alone in its group
        self._horizons = first.horizons()[:, None] if first.both_ways else None
        self._indexes: dict[torch.device, list[Tensor]] = {}  # a model may span several GPUs
        self._masks: dict[tuple[object, ...], Tensor] = {}

    def indexes(self, device: torch.device) -> list[Tensor]:
        """The flat rows, the positions as [sequences, queries], and the flat padded cells."""
        if device not in self._indexes:
            self._indexes[device] = uploaded(self._arrays, device)
        return self._indexes[device]

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
    ) -> Tensor:
        _, positions, cells = self.indexes(keys.device)
        count, queries = positions.shape
        others = self._seen_positions(positions, len(cells) // count, options)
        if others.shape[1] < len(cells) // count:
            cells = cells.view(count, -1).gather(1, others).flatten()
        kv_heads, scale = keys.shape[1], options.scale
        repeats = query.shape[1] // kv_heads
        keys, values = (
            x.index_select(0, cells).to(query.dtype).unflatten(0, (count, -1)).transpose(1, 2)
            for x in (keys, values)
        )  # [sequences, kv heads, length, size]
        mask = self._mask(positions, others, keys, options)
        query = query.unflatten(1, (kv_heads, repeats))
        if options.softcap or options.sinks is not None or options.bias is not None:
            return _attend_with_scores(query.unflatten(0, (count, -1)), keys, values, mask, options)
        if queries == 1:  # grouped-query attention: a KV head's query heads act as its query rows
            out = scaled_dot_product_attention(query, keys, values, mask, scale=scale)
            return out.flatten(1, 2)
        # One sequence: its KV heads are the batch dimension.
        keys, values = (x.transpose(0, 1).expand(-1, repeats, -1, -1) for x in (keys, values))
        query = query.permute(1, 2, 0, 3)
        out = scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        return out.permute(2, 0, 1, 3).flatten(1, 2)

    def _seen_positions(self, positions: Tensor, length: int, options: AttentionOptions) -> Tensor:
        """[sequences or 1, keys]. Under a causal window, only the last ones are gathered."""
        window = options.window if options.causal else None
        if not window or (count := window + positions.shape[1] - 1) >= length:
            return torch.arange(length, device=positions.device)[None]
        firsts = (positions[:, :1] + 1 - window).clamp(min=0)
        return firsts + torch.arange(count, device=positions.device)

    def _mask(
        self, positions: Tensor, others: Tensor, keys: Tensor, options: AttentionOptions
    ) -> Tensor:
        """[sequences, 1 or heads, queries, keys], to add to the scores."""
        own, others = positions[:, None, :, None], others[:, None, None]
        if (key := (options.window, options.chunk, keys.device, keys.dtype)) not in self._masks:
            last = own if options.causal else own[:, :, -1:].expand_as(own)
            if self._horizons is not None:
                (last,) = uploaded([self._horizons], own.device)
            hidden = others > last
            if options.window:
                hidden |= others <= own - options.window
            if options.window and not options.causal:
                hidden |= others >= own + options.window
            if options.chunk:
                hidden |= others < own - own % options.chunk
            self._masks[key] = keys.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        if (bias := options.bias) is None:
            return self._masks[key]
        reach = bias.shape[1] // 2
        distances = (others - own)[:, 0].clamp(-reach, reach - 1) + reach
        return self._masks[key] + bias[:, distances].transpose(0, 1)


def _attend_with_scores(
    query: Tensor,  # [sequences, queries, kv heads, repeats, size]
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    options: AttentionOptions,
) -> Tensor:
    """SDPA has neither soft caps nor sinks. With a bias, the mask has a row for each head."""
    count, _, kv_heads, repeats, size = query.shape
    step = max(1, _MAX_SCORES // (count * kv_heads * repeats * keys.shape[2]))
    query, parts = query * (options.scale or size**-0.5), []
    for rows, row_mask in zip(query.split(step, 1), mask.split(step, 2), strict=True):
        scores = torch.einsum("sqhrd,shld->shrql", rows, keys).float()
        if options.softcap:
            scores.div_(options.softcap).tanh_().mul_(options.softcap)
        scores += row_mask.unflatten(1, (kv_heads, repeats) if row_mask.shape[1] > 1 else (1, 1))
        weights = scores.softmax(-1)
        if options.sinks is not None:  # the keys' share of a softmax that includes the sink
            sinks = options.sinks.view(kv_heads, repeats, 1, 1)
            weights *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks)
        parts.append(torch.einsum("shrql,shld->sqhrd", weights.to(values.dtype), values))
    return torch.cat(parts, 1).flatten(2, 3).flatten(0, 1)


def group_by_length(chunks: Sequence[Chunk]) -> list[list[int]]:
    """Indexes of the chunks that attend together, so that one long sequence pads no short ones."""
    return _group([(chunk.start, len(chunk.tokens)) for chunk in chunks])


def _group(starts_and_counts: Sequence[tuple[int, int]]) -> list[list[int]]:
    groups = [[i] for i, (_, count) in enumerate(starts_and_counts) if count > 1]
    decodes = [(start + 1, i) for i, (start, count) in enumerate(starts_and_counts) if count == 1]
    longest = allowance = 0
    for length, i in sorted(decodes, reverse=True):
        allowance += length // 4 - (longest - length)
        if not longest or allowance < 0 or (len(groups[-1]) + 1) * longest > MAX_GATHERED_CELLS:
            groups.append([])
            longest, allowance = length, _PADDING_ALLOWANCE
        groups[-1].append(i)
    return [sorted(group) for group in groups]
