"""The pooled task on a GPU: the torch executor with the Triton kernels, on texts end to end."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from deployments.executors.attention.triton import Launches, TritonAttention, plan_spans
from deployments.executors.batch import Batch
from deployments.executors.device_check import fault_on_device
from deployments.executors.eager import TorchExecutor
from deployments.executors.fusion import fuse_layers
from deployments.executors.pooled import PooledModel
from deployments.executors.quantization import use_triton_kernels
from deployments.executors.uploads import uploaded
from deployments.executors.verify import mismatch, probe_batch
from deployments.kernels.cuda.paged_attention import LONG_SPAN_TOKENS
from deployments.protocol.specs import Share

_INDEXES = "token_ids", "positions", "new_cells", "logit_rows", "segment_ids"


@torch.inference_mode()
def checked_model(executor: TorchExecutor, share: Share) -> tuple[PooledModel | None, str | None]:
    """The model and the fused parts that it lost, or None and the reason."""
    place = partial(_on_device, share.device, executor.description.causal)
    _, batch = probe_batch(executor.description.embedding)
    expected = executor.hidden(replace(place(batch), attention=batch.attention))

    def check() -> str | None:
        return mismatch(executor.hidden(place(batch)), expected, exact=False, what="states")

    use_triton_kernels(executor, True)
    if fault := fault_on_device(check, share):
        return None, f"the Triton kernels failed their check: {fault}"
    return PooledModel(executor, place), "; ".join(fuse_layers(executor, check, share)) or None


def _on_device(device: str, causal: bool, batch: Batch) -> Batch:
    """A text's cells are its rows. So the list of all rows, from its first on, is its table."""
    sequences = batch.sequences
    if not causal:
        sequences = [each._replace(both_ways=(range(each.num_tokens),)) for each in sequences]
    planned = plan_spans(((each, each.rows.start) for each in sequences), LONG_SPAN_TOKENS)
    arrays = {name: own.numpy() for name in _INDEXES if (own := getattr(batch, name)) is not None}
    spans, *tensors = uploaded([np.array(planned), *arrays.values()], device)
    indexes = dict(zip(arrays, tensors, strict=True))
    attention = TritonAttention(spans, indexes["new_cells"][:, None], Launches(LONG_SPAN_TOKENS))
    return replace(batch, attention=attention, **indexes)  # type: ignore[arg-type]
