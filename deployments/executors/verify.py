"""The check at load: a fast way to compute a model is used only if it matches a plain one."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from deployments.engine.interfaces import Chunk, Runner
from deployments.engine.sequence_input import SequenceInput
from deployments.errors import LoadError
from deployments.executors.batch import Batch, whole_batch
from deployments.models.description import Embedding

logger = logging.getLogger(__name__)

Candidate = TypeVar("Candidate")

LONG_TOKENS = 140
"""More than a block of keys in either attention kernel."""
SHORT_TOKENS = 12

_DECODES = (3, 1, 1)  # the chunks that end a sequence: a draft, then single tokens
_CHUNK_LOGITS = 8


def verify(
    candidates: Iterable[Candidate], check: Callable[[Candidate], str | None]
) -> tuple[Candidate | None, str | None]:
    """The first candidate without a fault, and the fault of the first one if that is another."""
    first_fault = None
    for candidate in candidates:
        if (fault := fault_of(check, candidate)) is None:
            return candidate, first_fault
        logger.warning("Passing over a fast path: %s", fault)
        first_fault = first_fault or fault
    return None, first_fault


def fault_of(check: Callable[[Candidate], str | None], candidate: Candidate) -> str | None:
    """What `check` returns or raises."""
    try:
        return check(candidate)
    except LoadError:  # of the model's files or of the device: no other candidate would help
        raise
    except Exception as error:  # a kernel or a model's own code may raise anything
        logger.debug("A check raised", exc_info=True)
        return " ".join(str(error).split())[:300] or type(error).__name__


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
    return f"its {what} were off by {error:.2%} in the check at load"


def probe_texts(vocab_size: int, lengths: Sequence[int]) -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    low, high = vocab_size // 4, max(vocab_size // 2, 1)
    return [torch.randint(low, high, (each,), generator=generator).tolist() for each in lengths]


def probe_batch(embedding: Embedding) -> tuple[list[list[int]], Batch]:
    """A long text and a short one, as whole sequences."""
    longest = LONG_TOKENS
    if embedding.positions:
        skipped = 0 if embedding.padding_id is None else embedding.padding_id + 1
        longest = min(longest, embedding.positions.outputs - skipped)
    lengths = [longest, min(longest, SHORT_TOKENS)]
    texts = probe_texts(embedding.tokens.outputs, lengths)
    ids = np.concatenate(texts)
    return texts, whole_batch(ids, np.array(lengths), padding_id=embedding.padding_id)


class Reference:
    """A few sequences with their plain logits, which a runner must give in interleaved chunks."""

    def __init__(self, texts: Sequence[list[int]], logits: Iterable[Tensor], exact: bool) -> None:
        """`logits` has each text's [tokens, vocab]. `exact` is float32, and not quantised."""
        self.tokens, self._exact = sum(map(len, texts)), exact
        by_text = [list(_chunks(slot, text)) for slot, text in enumerate(texts)]
        self._steps = [[c for c in step if c.tokens] for step in zip(*by_text, strict=True)]
        self._expected: dict[tuple[int, int], Tensor] = {}
        for own, chunks in zip(logits, by_text, strict=True):
            self.vocab_size = own.shape[1]
            for chunk in (each for each in chunks if each.tokens):
                end = chunk.start + len(chunk.tokens)
                rows = own[end - chunk.num_logits : end]
                self._expected[chunk.slot, chunk.start] = rows.to("cpu", torch.float32, copy=True)

    @classmethod
    @torch.inference_mode()
    def of_transformers(cls, model: Any, max_context: int) -> Self:
        """Its own forward pass, past its window if that is short."""
        config = model.config.get_text_config()
        windows = (getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size"))
        past = [each + SHORT_TOKENS for each in windows if isinstance(each, int)]
        length = max([SHORT_TOKENS, *(each for each in past if each <= LONG_TOKENS)])
        lengths = [min(each, max_context) for each in (length, SHORT_TOKENS - 3)]
        texts = probe_texts(model.get_input_embeddings().weight.shape[0], lengths)
        inputs = (torch.tensor([ids], device=model.device) for ids in texts)
        is_exact = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
        return cls(texts, (model(input_ids=ids).logits[0] for ids in inputs), is_exact)

    def fault(self, runner: Runner, given: SequenceInput | None = None) -> str | None:
        """Prompts and decodes are compared apart: they take different variants of a kernel."""
        try:
            for steps in (self._steps[: -len(_DECODES)], self._steps[-len(_DECODES) :]):
                if not (steps := [[replace(c, input=given) for c in s] for s in steps if s]):
                    continue
                found = torch.cat([runner.forward(step).cpu() for step in steps])
                expected = [self._expected[c.slot, c.start] for step in steps for c in step]
                if fault := mismatch(found, torch.cat(expected), self._exact):
                    return fault
            return None
        finally:
            for slot in {slot for slot, _ in self._expected}:
                runner.free(slot)


def _chunks(slot: int, text: list[int]) -> Iterator[Chunk]:
    """A prompt in two, then the decodes. None rewinds, so recurrent models can take them."""
    start, prompt = 0, max(1, len(text) - sum(_DECODES))
    for size in (prompt - prompt // 3, prompt // 3, *_DECODES):
        tokens = text[start : start + size]
        yield Chunk(slot, start, tokens, min(len(tokens), _CHUNK_LOGITS))
        start += len(tokens)
