"""LongRoPE on an executor. Short and long sequences share one pool, and one set of CUDA graphs."""

from collections.abc import Sequence

from torch import Tensor

from deployments.engine.interfaces import Chunk, Runner
from deployments.engine.longrope import LongRopeRunner
from deployments.executors.executor import Executor


class SharedLongRopeRunner(LongRopeRunner):
    def __init__(self, paged: Runner, executor: Executor, step_tokens: int) -> None:
        """`paged` runs the executor."""
        short_tokens = executor.description.short_tokens
        assert short_tokens
        super().__init__(paged, _WithLongFactors(paged, executor), short_tokens, step_tokens)
        self.search_nucleus = paged.search_nucleus

    def restore(self) -> str | None:
        return self._short.restore()


class _WithLongFactors(Runner):
    def __init__(self, paged: Runner, executor: Executor) -> None:
        self.vocab_size, self.rewinds = paged.vocab_size, paged.rewinds
        self._paged, self._executor = paged, executor

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        self._executor.use_long_factors(True)
        try:
            return self._paged.forward(chunks)
        finally:
            self._executor.use_long_factors(False)

    def truncate(self, slot: int, length: int) -> None:
        self._paged.truncate(slot, length)

    def fork(self, source: int, target: int, length: int) -> None:
        self._paged.fork(source, target, length)

    def free(self, slot: int) -> None:
        self._paged.free(slot)
