"""Picks the next token of each row of logits, on the device that holds them.

A draw depends on the seed and the position alone, so neither batch-mates nor a resume change it.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from deployments.protocol import Sampling

_GREEDY_BELOW = 1e-5
_NUCLEUS_GUESS = 128  # most nuclei fit in this many tokens, which saves sorting the vocabulary


def penalise(logits: Tensor, sampling: Sampling, tokens: Sequence[int], prompt_length: int) -> None:
    """Apply penalties and biases to one row, in place."""
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(list(set(tokens)), device=logits.device)
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
    shifts = dict(sampling.logit_bias)
    if sampling.presence_penalty or sampling.frequency_penalty:
        for token, count in Counter(tokens[prompt_length:]).items():
            cost = sampling.presence_penalty + sampling.frequency_penalty * count
            shifts[token] = shifts.get(token, 0) - cost
    if shifts:
        logits[list(shifts)] += logits.new_tensor(list(shifts.values()))


def draw(seed: int, position: int) -> float:
    """A number in [0, 1) that float32 holds exactly."""
    digest = hashlib.blake2b(f"{seed}:{position}".encode(), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def sample(logits: Tensor, settings: Sequence[Sampling], draws: Sequence[float]) -> list[int]:
    """One token per row of [rows, vocab]; -1 for a row whose logits are not numbers."""
    peaks, tokens = logits.max(dim=-1)
    if rows := [row for row, each in enumerate(settings) if each.temperature >= _GREEDY_BELOW]:
        chosen = [settings[row] for row in rows]
        temperatures = logits.new_tensor([each.temperature for each in chosen])
        weights = (logits[rows] - peaks[rows, None]).div_(temperatures[:, None]).exp_()
        weights.masked_fill_(weights < _cutoffs(weights, chosen), 0)
        cumulative = weights.cumsum_(dim=-1)
        targets = logits.new_tensor([[draws[row]] for row in rows]) * cumulative[:, -1:]
        tokens[rows] = torch.searchsorted(cumulative, targets, right=True)[:, 0]
    return torch.where(peaks.isfinite(), tokens, -1).tolist()


def _cutoffs(weights: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """The least weight that passes top-k, then top-p, then min-p. A row's best weighs 1."""
    vocab = weights.shape[1]
    cutoffs = weights.new_tensor([[each.min_p] for each in settings])
    top_k = [each.top_k if 0 < each.top_k < vocab else 0 for each in settings]
    if not any(top_k) and all(each.top_p >= 1 for each in settings):
        return cutoffs

    k = torch.tensor(top_k, device=weights.device)[:, None]
    kth = (k - 1).clamp(min=0)
    top_p = weights.new_tensor([[each.top_p] for each in settings])
    totals = weights.sum(dim=-1, keepdim=True)
    width = max(_NUCLEUS_GUESS, *top_k)
    while True:
        best = weights.topk(min(width, vocab), dim=-1).values  # [rows, width], descending
        mass = best.cumsum(dim=-1)
        needed = torch.where(top_p < 1, top_p * torch.where(k > 0, mass.gather(1, kth), totals), 0)
        if width >= vocab or not (mass[:, -1:] < needed).any():
            break
        width *= 16
    last = torch.searchsorted(mass, needed).clamp(max=best.shape[1] - 1)
    cutoffs = cutoffs.maximum(torch.where(top_p < 1, best.gather(1, last), 0))
    return cutoffs.maximum(torch.where(k > 0, best.gather(1, kth), 0))
