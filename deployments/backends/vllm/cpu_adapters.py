"""Keeps an adapter out of the base model's replies, in vLLM's batches on a CPU.

vLLM gives a token with no adapter the slot -1, which its CPU operations read as the last slot.
Importing this module in vLLM's worker, as its `worker_extension_cls`, empties those tokens' rows. A
replica's warm-up runs the patch, so a vLLM whose names have changed fails the load.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

from deployments.backends.vllm.cpu_seeds import CpuWorkerExtension

__all__ = ["CpuWorkerExtension"]

_add_shrink = PunicaWrapperCPU.add_shrink


def _add_masked_shrink(wrapper: Any, y: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
    _add_shrink(wrapper, y, *args, **kwargs)
    has_none = wrapper.token_lora_indices[:, None] < 0
    for each in y:
        each.masked_fill_(has_none, 0)


PunicaWrapperCPU.add_shrink = _add_masked_shrink
