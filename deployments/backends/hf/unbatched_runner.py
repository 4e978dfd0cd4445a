"""A Runner for any transformers causal LM, on the model's own cache, one sequence at a time.

It serves what the shared attention cannot run exactly, such as ALiBi and long LongRoPE.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from deployments.engine.interfaces import Chunk, Runner

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


def cache_argument(module: nn.Module) -> str:
    """The name under which its `forward` takes a cache, if any. Models and versions differ."""
    arguments = inspect.signature(type(module).forward).parameters
    return next((name for name in _CACHE_NAMES if name in arguments), "")


@dataclass
class _State:
    tokens: list[int] = field(default_factory=list)
    computed: int = 0
    cache: Any = None


class UnbatchedRunner(Runner):
    rewinds = False

    def __init__(self, model: Any, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        # Many recurrent layers continue from their state one token at a time only. For those, a
        # prompt's chunks are collected and then read from the start in one pass.
        self.continues_in_chunks = True
        self._model = model
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_name = cache_argument(model)
        self._switch_at = _longrope_threshold(model.config.get_text_config())
        self._states: dict[int, _State] = {}

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        rows = [torch.empty(0, self.vocab_size, device=self._model.device)]
        for chunk in chunks:
            if chunk.start == 0:
                self._states[chunk.slot] = _State()
            state = self._states[chunk.slot]
            state.tokens += chunk.tokens
            if chunk.num_logits:
                rows.append(self._compute(state, chunk.num_logits).to(rows[0]))
            elif self.continues_in_chunks:
                self._compute(state, 1)
        return torch.cat(rows)

    def fork(self, source: int, target: int, length: int) -> None:
        raise NotImplementedError("a runner that cannot rewind cannot fork")

    def free(self, slot: int) -> None:
        self._states.pop(slot, None)

    def release(self) -> None:
        self._states.clear()

    def restore(self) -> None:
        """Each sequence makes its own cache."""

    def _compute(self, state: _State, num_logits: int) -> Tensor:
        end = len(state.tokens)
        if (
            state.cache is None
            or (end - state.computed > 1 and not self.continues_in_chunks)
            or state.computed <= self._switch_at < end
        ):
            state.computed, state.cache = 0, None
        device = self._model.device
        inputs = {
            "input_ids": torch.tensor([state.tokens[state.computed :]], device=device),
            "cache_position": torch.arange(state.computed, end, device=device),  # for remote code
            "logits_to_keep": num_logits,
            "use_cache": True,
            self._cache_name: state.cache,
        }
        output = self._model(**{k: v for k, v in inputs.items() if k in self._arguments})
        state.computed, state.cache = end, output.get(self._cache_name)
        return output.logits[0, -num_logits:]


def _longrope_threshold(config: Any) -> int:
    """Past this length, LongRoPE rotates every position differently, so cached keys are stale."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return 0
    return rope["original_max_position_embeddings"]
