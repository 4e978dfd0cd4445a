"""KaLM rerankers: a T5Gemma2 decoder reads the query, and attends to a pooled document.

The encoder never sees the query, so a document that is still in the cache costs only the decoder.
"""

import hashlib
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from deployments.scoring.formats import KalmFormat
from deployments.scoring.inputs import EncodedPair


def pool(states: Tensor, chunk_size: int) -> Tensor:
    """Average [tokens, width] over runs of `chunk_size` tokens. The last run may be short."""
    runs = torch.nn.functional.avg_pool1d(states.float().T, chunk_size, ceil_mode=True)
    return runs.T.to(states.dtype).contiguous()


class Kalm:
    """The batcher's forward pass for this family."""

    def __init__(self, model: Any, layout: KalmFormat, chunk_size: int, cache_bytes: int) -> None:
        body = model.base_model
        del body.encoder.vision_tower, body.encoder.multi_modal_projector
        self._encoder, self._decoder = body.encoder.text_model, body.decoder
        head = model.get_output_embeddings().weight.detach()
        self._head = head[[layout.no_id, layout.yes_id]].float()
        self._softcap = model.config.decoder.final_logit_softcapping
        self._pad_id = layout.pad_id
        self._chunk_size = chunk_size
        self._cache: LRUCache[bytes, Tensor] = LRUCache(cache_bytes, lambda states: states.nbytes)

    def cached_states(self) -> list[Tensor]:
        return list(self._cache.values())

    @torch.inference_mode()
    def __call__(self, pairs: Sequence[EncodedPair]) -> list[float]:
        documents, document_mask = _pad(self._pooled([pair.encoder_ids for pair in pairs]), 0)
        ids, mask = _pad([self._tensor(pair.ids) for pair in pairs], self._pad_id)
        states = self._decoder(
            input_ids=ids,
            attention_mask=mask,
            encoder_hidden_states=documents,
            encoder_attention_mask=document_mask,
            use_cache=False,
        ).last_hidden_state
        last = states[range(len(pairs)), [len(pair.ids) - 1 for pair in pairs]]  # [pairs, width]
        logits = last.to(self._head) @ self._head.T
        if self._softcap:
            logits = torch.tanh(logits / self._softcap) * self._softcap
        return (logits[:, 1] - logits[:, 0]).tolist()

    def _pooled(self, documents: Sequence[Sequence[int]]) -> list[Tensor]:
        keys = [hashlib.sha256(array("l", ids)).digest() for ids in documents]
        found = {key: states for key in keys if (states := self._cache.get(key)) is not None}
        if new := {key: ids for key, ids in zip(keys, documents, strict=True) if key not in found}:
            ids, mask = _pad([self._tensor(ids) for ids in new.values()], self._pad_id)
            encoded = self._encoder(input_ids=ids, attention_mask=mask).last_hidden_state
            for key, states in zip(new, encoded, strict=True):
                found[key] = pool(states[: len(new[key])], self._chunk_size)
                if found[key].nbytes <= self._cache.maxsize:
                    self._cache[key] = found[key]
        return [found[key] for key in keys]

    def _tensor(self, ids: Sequence[int]) -> Tensor:
        return torch.tensor(ids, device=self._encoder.device)


def _pad(rows: list[Tensor], value: int) -> tuple[Tensor, Tensor]:
    """The rows padded on the right, and a mask of what is real."""
    padded = pad_sequence(rows, batch_first=True, padding_value=value)
    mask = torch.arange(padded.shape[1]) < torch.tensor([[len(row)] for row in rows])
    return padded, mask.to(padded.device)
