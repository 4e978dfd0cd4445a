"""The trial at load: a fast path is used only if it matches a plain one on a few tokens."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from deployments.engine.interfaces import Chunk, Runner
from deployments.executors.batch import Batch
from deployments.executors.runner import Forward, PagedRunner

logger = logging.getLogger(__name__)

TRIAL_TOKENS = 8
"""In each of the trial's two sequences."""


class KernelReport(NamedTuple):
    """For `ModelInfo.kernels` and `kernels_reason`."""

    kernels: str
    reason: str | None

    @classmethod
    def unfused(cls, fault: str) -> "KernelReport":
        """The linear layers run on the CPU kernels, but the fused layers failed their trial."""
        logger.warning("This model's layers are not fused: %s", fault)
        return cls("cpu", f"its layers are not fused: {fault}")


def is_exact(model: Any) -> bool:
    """Whether two correct ways to compute a transformers model differ only by float32 rounding."""
    return model.dtype == torch.float32 and not getattr(model, "is_quantized", False)


def mismatch(found: Tensor, expected: Tensor, exact: bool, what: str = "logits") -> str | None:
    """How far off `found` is, if that is more than rounding explains. Both are [rows, width].

    In 16 bits the median row counts: rounding alone can move a real model's odd row by half.
    """
    found, expected = found.float().cpu(), expected.float().cpu()
    error = (found - expected).norm() / expected.norm().clamp(min=1e-30)
    if not exact and error.isfinite():
        by_row = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
        # The upper median, so that one wrong sequence of two shows; of two rows, the better.
        error = by_row.flatten().sort().values[by_row.numel() // 2 if by_row.numel() > 2 else 0]
    if error <= (1e-4 if exact else 0.1):
        return None
    return f"its {what} were off by {error:.2%} in a trial"


class _WholeSequence:
    """Stands in for a Batch: one sequence on torch's attention, with no KV cache."""

    def __init__(self, ids: list[int], device: torch.device | str) -> None:
        self.token_ids = torch.tensor(ids, device=device)
        self.positions = self.logit_rows = torch.arange(len(ids), device=device)

    def attend(self, layer: int, *query_key_value: Tensor) -> Tensor:
        query, key, value = (each.transpose(0, 1) for each in query_key_value)
        out = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return out.transpose(0, 1)


class Trial:
    """Two short sequences, in interleaved chunks, against the model's plain forward pass."""

    def __init__(self, model: Any) -> None:
        """For a transformers model."""
        self._record(
            lambda ids: model(input_ids=torch.tensor([ids], device=model.device)).logits[0],
            model.get_input_embeddings().weight.shape[0],
            is_exact(model),
        )

    @classmethod
    def of_function(
        cls, logits_of: Callable[[list[int]], Tensor], vocab_size: int, exact: bool
    ) -> "Trial":
        """For any reference that gives one sequence's [tokens, vocab] logits."""
        trial = cls.__new__(cls)
        trial._record(logits_of, vocab_size, exact)
        return trial

    @classmethod
    def of_forward(
        cls, forward: Forward, vocab_size: int, exact: bool, device: str = "cpu"
    ) -> "Trial":
        """For one of Fleetserve's own models, in its plain torch form."""
        return cls.of_function(
            lambda ids: forward(cast(Batch, _WholeSequence(ids, device))), vocab_size, exact
        )

    @torch.inference_mode()
    def _record(self, logits_of: Callable[[list[int]], Tensor], vocab: int, exact: bool) -> None:
        generator = torch.Generator().manual_seed(0)
        low, high = vocab // 4, max(vocab // 2, 1)
        tokens = torch.randint(low, high, (2, TRIAL_TOKENS), generator=generator)
        self._tokens: list[list[int]] = tokens.tolist()
        self._expected = torch.stack([logits_of(row).float().cpu() for row in self._tokens])
        self._exact = exact
        self.vocab_size = self._expected.shape[-1]

    def run(self, runner: Runner) -> str | None:
        """What went wrong, if anything."""
        for start, end in ((0, 4), (4, 7), (7, TRIAL_TOKENS)):
            chunks = [Chunk(i, start, self._tokens[i][start:end], end - start) for i in (0, 1)]
            expected = self._expected[:, start:end].flatten(0, 1)
            try:
                fault = mismatch(runner.forward(chunks), expected, self._exact)
            except Exception as failure:
                return str(failure) or type(failure).__name__
            if fault:
                return fault
        return None

    def run_on(self, forward: Forward) -> str | None:
        """The same for a model's function over a KV pool on the CPU."""
        return self.run(PagedRunner(forward, self.vocab_size, 2 * TRIAL_TOKENS, "cpu"))

    def choose(self, fused: Forward, unfused: Forward) -> tuple[Forward, KernelReport]:
        """Of two functions over packed layers, the fused one if it passes."""
        if fault := self.run_on(fused):
            return unfused, KernelReport.unfused(fault)
        return fused, KernelReport("cpu", None)
