"""Our batcher in front of vLLM's async pooling engine, for rerankers and embedding models.

vLLM serves first come, first served, so inputs wait in our batcher, where a small request can
overtake. Two batches are in flight at a time, so that vLLM never waits for the next.
"""

import asyncio
import threading
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from deployments.engine.step_health import StepHealth
from deployments.errors import EngineFailure
from deployments.scoring.batcher import Batcher, Input, Result
from deployments.scoring.inputs import Encoded
from deployments.scoring.schedule import BatchLimits

_LANES = 2


def batch_arguments(limits: BatchLimits, max_length: int) -> dict[str, Any]:
    return {
        "runner": "pooling",
        "max_num_seqs": limits.rows,
        "max_num_batched_tokens": max(limits.tokens, max_length),
    }


class VllmBatcher(Batcher[Input, Result]):
    def __init__(
        self,
        llm: Any,
        task: str,
        read: Callable[[list[Tensor], Sequence[Input]], Iterable[Result]],
        limits: BatchLimits,
        health: StepHealth,
    ) -> None:
        """`read` turns the outputs of vLLM's pooling `task` for a batch into its results."""
        self._llm = llm
        self._task = task
        self._read = read
        # vLLM's client costs some work per input, which its own loop keeps from the replica's.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True).start()
        super().__init__(self._run_on_vllm, limits.unpadded(), health, _LANES)

    def check_health(self) -> None:
        super().check_health()
        if self._llm.errored:
            raise EngineFailure("vLLM's engine has died")

    def close(self) -> None:
        super().close()
        self._llm.shutdown()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run_on_vllm(self, batch: Sequence[Input]) -> Iterable[Result]:
        outputs = asyncio.run_coroutine_threadsafe(self._outputs(batch), self._loop).result()
        return self._read(outputs, batch)

    async def _outputs(self, batch: Sequence[Input]) -> list[Tensor]:
        return await asyncio.gather(*(self._output(row) for row in batch))

    async def _output(self, row: Encoded) -> Tensor:
        from vllm import PoolingParams

        params = PoolingParams(task=self._task, use_activation=False)
        if row.second_segment is not None:
            params.extra_kwargs = {"compressed_token_type_ids": row.second_segment}
        prompt = {"type": "token", "prompt_token_ids": list(row.ids)}
        [output] = [each async for each in self._llm.encode(prompt, params, uuid.uuid4().hex)]
        if output.error:
            raise EngineFailure("vLLM failed on an input")
        data: Tensor = output.outputs.data
        return data
