"""When each token was spoken: the cheapest path through the decoder's attention to the audio."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from deployments.speech.decoder import Decoder

_MEDIAN_FRAMES = 7


class Aligner:
    def __init__(self, decoder: Decoder, heads: Iterable[Sequence[int]]) -> None:
        """`heads` has the layer and the index of each head that follows the speech."""
        self._decoder = decoder
        self._heads: defaultdict[int, list[int]] = defaultdict(list)
        for layer, head in heads:
            self._heads[layer].append(head)

    def token_frames(
        self, slot: int, prefix: Sequence[int], text: Sequence[int], frames: int
    ) -> np.ndarray:
        """The frame at which each token of `text` starts, and that at which the last one ends.

        It overwrites the slot's text.
        """
        frames = max(frames, _MEDIAN_FRAMES)
        total = torch.zeros(len(text) + 1, frames, device=self._decoder.device)

        def observe(layer: int, scores: Tensor) -> None:
            for head in self._heads.get(layer, ()):
                weights = scores[0, :, head, :frames].float().softmax(1)
                spread, mean = torch.std_mean(weights, 0, correction=0)
                # The row of the token before attends to where this one is spoken.
                own = ((weights - mean) / spread.clamp(min=1e-12))[len(prefix) - 1 :]
                padded = F.pad(own, (_MEDIAN_FRAMES // 2,) * 2, "reflect")
                total.add_(padded.unfold(1, _MEDIAN_FRAMES, 1).median(2).values)

        self._decoder.states(slot, [[*prefix, *text]], [0], observe)
        return first_columns(-total.cpu().double().numpy())


def first_columns(costs: np.ndarray) -> np.ndarray:
    """Dynamic time warping: where the cheapest path from corner to corner enters each row."""
    totals = np.full((costs.shape[0] + 1, costs.shape[1] + 1), np.inf)
    totals[0, 0] = 0
    for row, own in enumerate(costs):
        # A path enters the row from above or from the diagonal, and then runs along it.
        entering, sums = np.minimum(totals[row, :-1], totals[row, 1:]), own.cumsum()
        totals[row + 1, 1:] = np.minimum.accumulate(entering - (sums - own)) + sums
    columns, (row, column) = np.zeros(len(costs), int), costs.shape
    while row:
        columns[row - 1] = column - 1
        steps = (row - 1, column - 1), (row - 1, column), (row, column - 1)
        row, column = min(steps, key=totals.__getitem__)
    return columns
