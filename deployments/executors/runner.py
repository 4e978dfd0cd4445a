"""The Runner of the torch backends, over any function from a Batch to its `logit_rows`' logits."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from deployments.engine.interfaces import Chunk, Runner, fill_in_picks
from deployments.executors.attention.cpu import CpuAttention
from deployments.executors.attention.plain import PlainAttention
from deployments.executors.batch import Batch, add_adapters, add_images, lay_out
from deployments.executors.kv_pool import KvPool
from deployments.executors.uploads import uploaded

Forward = Callable[[Batch], Tensor]


class PagedRunner(Runner):
    """A slot may be any integer: only the cells that all slots hold together are bounded."""

    rewinds = True
    shares_cells = True
    cache_slots = 256

    def __init__(
        self,
        model: Forward,
        vocab_size: int,
        kv_tokens: int,
        device: torch.device | str,
        kernels: Literal["auto", "plain"] = "auto",
    ) -> None:
        self.vocab_size = vocab_size
        self.pool = KvPool(kv_tokens)
        self._model = model
        self._device = torch.device(device)
        self.interruptible = self._device.type == "cpu"
        uses_c_kernel = kernels == "auto" and self._device.type == "cpu"
        self._attention = CpuAttention if uses_c_kernel else PlainAttention

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        sequences, indexes = lay_out(self.pool, chunks)
        tensors = uploaded(indexes, self._device)
        batch = Batch(self.pool, self._attention(sequences), sequences, *tensors)
        fill_in_picks(batch.token_ids, chunks)
        add_images(batch, chunks)
        add_adapters(batch, chunks)
        return self._model(batch).float()

    def truncate(self, slot: int, length: int) -> None:
        self.pool.truncate(slot, length)

    def fork(self, source: int, target: int, length: int) -> None:
        self.pool.fork(source, target, length)

    def free(self, slot: int) -> None:
        self.pool.truncate(slot, 0)

    def release(self) -> None:
        """Empty every slot, and free all memory but the weights'. The next step takes it again."""
        self.pool.release()
