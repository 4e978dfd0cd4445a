import threading
from types import SimpleNamespace

import pytest
import torch

from deployments.backends.hf.split_batcher import SplitBatcher
from deployments.engine.step_health import StepHealth
from deployments.scoring.schedule import BATCH_LIMITS


@pytest.mark.parametrize(
    ("threads", "inputs", "at_once", "each_has"), [(4, 1, 1, 4), (4, 2, 2, 2), (3, 2, 1, 3)]
)
async def test_batches_share_the_threads_without_exceeding_them(threads, inputs, at_once, each_has):
    together = threading.Barrier(at_once, timeout=60)

    def forward(batch):
        together.wait()
        return [torch.get_num_threads()] * len(batch)

    torch.set_num_threads(threads)
    batcher = SplitBatcher(forward, BATCH_LIMITS["cpu"], StepHealth())
    try:
        done = await batcher.submit([lambda: [SimpleNamespace(tokens=200)] * inputs], None, "")
    finally:
        batcher.close()
    assert [result for _, result in done] == [each_has] * inputs
