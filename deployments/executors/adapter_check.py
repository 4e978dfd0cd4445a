"""Compares the kernel for adapters with torch, on each shape of product that a model has."""

import numpy as np
import torch

from deployments.adapters.lora import Factors
from deployments.executors.eager import TorchExecutor
from deployments.executors.low_rank import Segment, adapter_spans
from deployments.executors.torch_layers import Projection
from deployments.executors.uploads import uploaded
from deployments.executors.verify import mismatch
from deployments.kernels.cuda.gathered_low_rank import add_low_rank
from deployments.models.description import Matrix

_RANKS = 3, 24  # under one of the kernel's blocks, and over
_ROWS = 17  # of each adapter: more than a span


@torch.inference_mode()
def low_rank_fault(executor: TorchExecutor) -> str | None:
    random = np.random.default_rng(0)

    def factors(matrix: Matrix, rank: int) -> Factors:
        shapes = (rank, matrix.inputs), (matrix.outputs, rank)
        a, b = (random.standard_normal(shape, np.float32) for shape in shapes)
        return Factors(matrix, a, b, matrix.inputs**-0.5)

    projections = (each for each in executor.modules() if isinstance(each, Projection))
    by_shape = {(each.matrices[0].inputs, *each.sizes): each for each in projections}
    for (inputs, *sizes), layer in by_shape.items():
        adapters = [executor.adapter_of(factors(m, r) for m in layer.matrices) for r in _RANKS]
        segments = [Segment(slice(i * _ROWS, (i + 1) * _ROWS), a) for i, a in enumerate(adapters)]
        x = torch.from_numpy(random.standard_normal((len(_RANKS) * _ROWS, inputs), np.float32))
        x = x.to(executor.device, executor.dtype)
        found, expected = (x.new_zeros(len(x), sum(sizes)) for _ in range(2))
        (spans,) = uploaded([adapter_spans(segments)], executor.device)
        add_low_rank(spans, found, x, layer.first_index, sizes)
        layer.add_updates(expected, x, segments)
        if fault := mismatch(found, expected, exact=False, what="products"):
            return fault
    return None
