"""Temperature, top-k, top-p and min-p over rows of logits, then inverse-CDF sampling.

Scans and sorts of a whole row are slow, and reductions are fast. So a row is cut into blocks, and
each search first finds its blocks and then looks inside them. Only on a CPU is a value ever read.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deployments.protocol.messages import Sampling

_BLOCK = 64
_NUCLEUS_GUESS = 64  # most nuclei fit in this many tokens, which saves sorting the vocabulary
_LEAST_EXPONENT = -60.0  # far below what a draw can reach; denormal numbers are slow on a CPU
_LEAST_WEIGHT = 1e-25  # a little above its exponential
_BELOW_ONE = 1 - 2**-24
_DIGIT_BITS = 10  # a float32 from 0 to 1 has three such digits

NucleusSearch = Callable[[Tensor, Tensor], Tensor]
"""As `find_nucleus`."""


class Filters:
    """What the host knows of the rows' settings, so that it can skip work that none needs."""

    def __init__(self, settings: Sequence[Sampling], vocab: int) -> None:
        self._settings = settings
        self.top_k = [each.top_k if 0 < each.top_k < vocab else 0 for each in settings]
        pairs = zip(settings, self.top_k, strict=True)
        self.open_nucleus = any(each.top_p < 1 and not k for each, k in pairs)  # with no top-k
        self.min_p = any(each.min_p for each in settings)

    def table(self, draws: Sequence[float]) -> NDArray[np.float32]:
        """[5, rows, 1], for `sample_rows`."""
        rows = zip(self._settings, self.top_k, draws, strict=True)
        values = [(each.temperature, k, each.top_p, each.min_p, draw) for each, k, draw in rows]
        return np.array(values, np.float32).T.copy()[:, :, None]


def most_likely(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest logit and its token. A NaN counts as the largest."""
    if logits.is_cpu:  # numpy's argmax uses SIMD, and torch's does not
        tokens = torch.from_numpy(logits.numpy().argmax(axis=1))
        return logits.gather(1, tokens[:, None])[:, 0], tokens
    peaks, tokens = logits.max(dim=-1)
    return peaks, tokens


def largest(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`: the `count` largest values of each row, in descending order, and their indexes."""
    stride, odd = divmod(rows.shape[1], _BLOCK)
    if odd or not 0 < count < stride // 2:
        values, indexes = rows.topk(min(count, rows.shape[1]), dim=-1)
        return values, indexes
    # Here a block is every `stride`th value. The best lie in the blocks with the largest maxima.
    blocks = rows.unflatten(1, (_BLOCK, stride))
    chosen = blocks.amax(dim=1).topk(count, dim=-1, sorted=False).indices
    values, at = blocks.gather(2, chosen[:, None].expand(-1, _BLOCK, -1)).flatten(1).topk(count)
    return values, at // count * stride + chosen.gather(1, at % count)


def sample_rows(
    logits: Tensor, peaks: Tensor, settings: Tensor, filters: Filters, search: NucleusSearch
) -> Tensor:
    """A token for each row of [rows, vocab], which is overwritten."""
    temperature, top_k, top_p, min_p, draws = settings
    vocab = logits.shape[1]
    weights = logits.sub_(peaks[:, None]).div_(temperature).clamp_(min=_LEAST_EXPONENT).exp_()
    torch.threshold_(weights, _LEAST_WEIGHT, 0)  # a row's best weighs 1, and a banned token 0
    if vocab % _BLOCK:
        weights = torch.nn.functional.pad(weights, (0, -vocab % _BLOCK))
    cutoffs = min_p
    if width := max(filters.top_k):
        cutoffs = cutoffs.maximum(_top_k_cutoffs(weights, top_k.long(), top_p, width))
    if filters.open_nucleus:
        needed = top_p * weights.sum(dim=-1, keepdim=True)
        cutoffs = cutoffs.maximum(search(weights, needed.where((top_p < 1) & (top_k == 0), 0)))
    if width or filters.open_nucleus or filters.min_p:
        _drop_below(weights, cutoffs)
    return _invert_cdf(weights.unflatten(1, (-1, _BLOCK)), draws).clamp_(max=vocab - 1)


def _drop_below(weights: Tensor, cutoffs: Tensor) -> None:
    weights.mul_(torch.ge(weights, cutoffs, out=torch.empty_like(weights)))  # bools are slower


def _top_k_cutoffs(weights: Tensor, top_k: Tensor, top_p: Tensor, width: int) -> Tensor:
    """The least weight that passes top-k and then top-p; 0 in a row that has no top-k."""
    kth = (top_k - 1).clamp(min=0)
    best, _ = largest(weights, width)
    mass = best.cumsum(dim=-1)
    last = torch.searchsorted(mass, top_p * mass.gather(1, kth)).minimum(kth)
    return best.gather(1, last.where(top_p < 1, kth)).where(top_k > 0, 0)


def find_nucleus(weights: Tensor, needed: Tensor) -> Tensor:
    """Each row's largest cutoff that keeps its `needed` mass, or 0 if that is 0."""
    return (sort_nucleus if weights.is_cpu else select_nucleus)(weights, needed)


def sort_nucleus(weights: Tensor, needed: Tensor) -> Tensor:
    """`find_nucleus` for a CPU, which can be asked whether the few best tokens were enough."""
    best, _ = largest(weights, _NUCLEUS_GUESS)
    mass = best.cumsum(dim=-1)
    cutoffs = best.gather(1, torch.searchsorted(mass, needed).clamp(max=best.shape[1] - 1))
    for row in (mass[:, -1] < needed[:, 0]).nonzero()[:, 0].tolist():
        cutoffs[row] = _wide_nucleus_cutoff(weights[row].numpy(), float(needed[row]))
    return cutoffs.where(needed > 0, 0)


def select_nucleus(weights: Tensor, needed: Tensor) -> Tensor:
    """`find_nucleus` by radix selection, with no sort and no read: for a GPU without our kernel.

    Non-negative floats are ordered as their bits are. Each pass weighs the tokens by their next
    digit. A GPU adds them in any order, which in float64 moves no cutoff.
    """
    bits, mass, digits = weights.view(torch.int32), weights.double(), 1 << _DIGIT_BITS
    cutoffs = bits.new_zeros(len(bits), 1)
    for shift in (2 * _DIGIT_BITS, _DIGIT_BITS, 0):
        # The first bin has the tokens above every digit, and the last those below.
        bins = (digits - ((bits - cutoffs) >> shift)).clamp_(0, digits + 1).long()
        totals = mass.new_zeros(len(bits), digits + 2).scatter_add_(1, bins, mass).cumsum(dim=-1)
        too_high = (totals[:, 1:digits].float() < needed).sum(dim=-1, keepdim=True)
        cutoffs += (digits - 1 - too_high.int()) << shift
    return cutoffs.view(torch.float32).where(needed > 0, 0)


def _wide_nucleus_cutoff(weights: NDArray[np.float32], needed: float) -> float:
    # Tokens below this weight sum to less than the mass that is left out.
    floor = min(1.0, (float(weights.sum()) - needed) / len(weights))
    best = np.sort(weights[weights >= floor])[::-1]
    mass = best.cumsum(dtype=np.float64).astype(np.float32)  # as torch sums
    return float(best[min(int(mass.searchsorted(needed)), len(best) - 1)])


def _invert_cdf(blocks: Tensor, draws: Tensor) -> Tensor:
    """In [rows, blocks, block] of weights, the token at which each row's CDF passes its draw."""
    block, within = _locate(blocks.sum(dim=-1), draws)
    weights = blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK))[:, 0]
    return (block * _BLOCK + _locate(weights, within)[0])[:, 0]


def _locate(weights: Tensor, fractions: Tensor) -> tuple[Tensor, Tensor]:
    """Which weight covers each fraction of its row's sum, and what fraction of it that is."""
    # A parallel scan may round each entry differently, and must not give a zero weight a range.
    ends = weights.cumsum(dim=-1).where(weights > 0, 0).cummax(dim=-1).values
    targets = fractions * ends[:, -1:]
    index = torch.searchsorted(ends, targets, right=True).clamp_(max=weights.shape[1] - 1)
    within = 1 - (ends.gather(1, index) - targets) / weights.gather(1, index)
    return index, within.clamp_(0, _BELOW_ONE)
