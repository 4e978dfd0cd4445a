"""Captures a function of static tensors as a CUDA graph, which replays it in one launch."""

import weakref
from collections.abc import Callable

import torch

Step = Callable[[], None]

_idle_streams: list[torch.cuda.Stream] = []  # torch has 32, and hands them out in turn


def bucket_sizes(max_rows: int) -> list[int]:
    """The row counts that get a graph. A step is padded to the next one."""
    sizes = [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384]
    return [*(size for size in sizes if size < max_rows), max_rows]


class GraphRecorder:
    """Its graphs share one memory pool, so they must not run at the same time.

    It has a stream to itself, and must outlive its graphs: they use that stream's cuBLAS workspace,
    which torch frees along with any graph that was captured there.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream: torch.cuda.Stream | None = None
        if device.type == "cuda":
            self._stream = _idle_streams.pop() if _idle_streams else torch.cuda.Stream()
            weakref.finalize(self, _idle_streams.append, self._stream)

    def start_pool(self) -> None:
        """Call before each set of graphs. A pool ends with its last graph."""
        self._pool = None if self._stream is None else torch.cuda.graph_pool_handle()

    def capture(self, step: Step) -> Step:
        """On a CPU, where tests run the logic around graphs, the replay is the step itself."""
        if self._stream is None:
            return step
        graph, stream = torch.cuda.CUDAGraph(), self._stream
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
