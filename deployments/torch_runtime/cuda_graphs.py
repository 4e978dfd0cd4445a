"""Captures a function of static tensors as a CUDA graph, which replays it in one launch."""

from collections.abc import Callable
from functools import cache

import torch

Step = Callable[[], None]


def bucket_sizes(max_rows: int) -> list[int]:
    """The row counts that get a graph. A step is padded to the next one."""
    sizes = [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384]
    return [*(size for size in sizes if size < max_rows), max_rows]


class GraphRecorder:
    """Its graphs share one memory pool, so they must not run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def capture(self, step: Step) -> Step:
        """On a CPU, where tests run the logic around graphs, the replay is the step itself."""
        if self._pool is None:
            return step
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # `torch.cuda.graph` does not restore it after a failure
            _warm_up(step)
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                step()
        return graph.replay


def _warm_up(step: Step) -> None:
    """Compile kernels and allocate cuBLAS's workspace, neither of which a capture can do.

    A step that waits for the GPU raises here. In a capture it would also damage torch's state.
    """
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.synchronize()


@cache
def _capture_stream() -> torch.cuda.Stream:
    """One for the process, because each stream keeps a cuBLAS workspace for good."""
    return torch.cuda.Stream()
