"""Cross-encoders and Qwen3-style rerankers on vLLM's async pooling engine.

vLLM serves first come, first served, so pairs wait in our batcher, where a small request can
overtake. Two batches are in flight at a time, so that vLLM never waits for the next.
"""

import asyncio
import threading
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from deployments.backends.vllm import launch
from deployments.errors import EngineFailure, LoadError
from deployments.model_info import RerankerInfo
from deployments.scoring.batcher import BatchingScorer
from deployments.scoring.checkpoint import Checkpoint
from deployments.scoring.formats import PairFormat
from deployments.scoring.interfaces import EncodedPair, Scorer
from deployments.scoring.schedule import BATCH_LIMITS, BatchLimits
from deployments.specs import RerankerSpec, Share

_LANES = 2


def load(spec: RerankerSpec, share: Share) -> Scorer:
    checkpoint = Checkpoint.fetch(spec, share)
    limits = BATCH_LIMITS[share.device]
    limits = replace(limits, padding_tokens=limits.tokens)  # vLLM does not pad
    share = replace(share, max_context=checkpoint.format.max_length)
    arguments = launch.engine_arguments(
        spec, share, checkpoint.folder, pooling_arguments(checkpoint, limits)
    )
    info = replace(
        checkpoint.info(limits.pairs),
        gpu_memory_utilization=arguments.get("gpu_memory_utilization", 0.0),
        tensor_parallel_size=arguments["tensor_parallel_size"],
    )
    return VllmScorer(launch.start(arguments, share), checkpoint.format, limits, info)


def pooling_arguments(checkpoint: Checkpoint, limits: BatchLimits) -> dict[str, Any]:
    if checkpoint.format.family == "kalm":
        raise LoadError("vLLM cannot run KaLM's architecture. Use `backend: transformers`")
    arguments: dict[str, Any] = {
        "runner": "pooling",
        "max_num_seqs": limits.pairs,
        "max_num_batched_tokens": max(limits.tokens, checkpoint.format.max_length),
    }
    if checkpoint.format.family == "qwen3" and not checkpoint.is_classifier:
        # vLLM makes a classifier out of the two rows of the language model's head.
        classifier = checkpoint.config.architectures[0].removesuffix("CausalLM")
        arguments["hf_overrides"] = {
            "architectures": [f"{classifier}SequenceClassification"],
            "classifier_from_token": ["no", "yes"],
            "is_original_qwen3_reranker": True,
            "method": "from_2_way_softmax",  # which the line above implies for Qwen3 alone
        }
    return arguments


class VllmScorer(BatchingScorer):
    def __init__(
        self, llm: Any, pair_format: PairFormat, limits: BatchLimits, info: RerankerInfo
    ) -> None:
        self._llm = llm
        # vLLM's client costs some work per pair, which its own loop keeps from the replica's.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True).start()
        super().__init__(pair_format, self._run_on_vllm, limits, info, _LANES)

    def check_health(self) -> None:
        super().check_health()
        if self._llm.errored:
            raise EngineFailure("vLLM's engine has died")

    def close(self) -> None:
        super().close()
        self._llm.shutdown()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run_on_vllm(self, pairs: Sequence[EncodedPair]) -> list[float]:
        return asyncio.run_coroutine_threadsafe(self._margins(pairs), self._loop).result()

    async def _margins(self, pairs: Sequence[EncodedPair]) -> list[float]:
        return await asyncio.gather(*(self._margin(pair) for pair in pairs))

    async def _margin(self, pair: EncodedPair) -> float:
        from vllm import PoolingParams

        params = PoolingParams(task="classify", use_activation=False)
        if pair.second_segment is not None:
            params.extra_kwargs = {"compressed_token_type_ids": pair.second_segment}
        prompt = {"type": "token", "prompt_token_ids": list(pair.ids)}
        [output] = [each async for each in self._llm.encode(prompt, params, uuid.uuid4().hex)]
        if output.error:
            raise EngineFailure("vLLM failed on a pair")
        logits: list[float] = output.outputs.data.tolist()
        return logits[0] if len(logits) == 1 else logits[1] - logits[0]
