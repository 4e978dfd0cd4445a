"""Cross-encoders and Qwen3-style rerankers on vLLM's pooling engine."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from deployments.backends.vllm import launch
from deployments.backends.vllm.checks import check_files
from deployments.backends.vllm.pooling import VllmBatcher, batch_arguments
from deployments.engine.step_health import StepHealth
from deployments.errors import LoadError
from deployments.protocol.specs import RerankerSpec, Share
from deployments.scoring.checkpoint import Checkpoint
from deployments.scoring.formats import CrossEncoderFormat, Qwen3Format
from deployments.scoring.inputs import EncodedPair
from deployments.scoring.interfaces import Scorer
from deployments.scoring.schedule import BATCH_LIMITS, BatchLimits
from deployments.scoring.scorer import BatchingScorer

_PLAIN_HEAD = {
    "logits_scaling": (None, 1),
    "logit_scale": (None, 1),
    "final_logit_softcapping": (None,),
    "lm_head_bias": (None, False),
}
_BIASED_HEADS = ("phi", "gptj", "codegen")


def load(spec: RerankerSpec, share: Share) -> Scorer:
    checkpoint = Checkpoint.fetch(spec, share)
    limits = BATCH_LIMITS[share.device]
    share = replace(share, max_context=checkpoint.format.max_length)
    arguments = launch.engine_arguments(
        spec, share, checkpoint.folder, pooling_arguments(checkpoint, limits)
    )
    info = replace(
        checkpoint.info(limits.rows),
        gpu_memory_utilization=arguments.get("gpu_memory_utilization", 0.0),
        tensor_parallel_size=arguments["tensor_parallel_size"],
    )
    check_files(spec)
    llm = launch.start(arguments, share)
    batcher = VllmBatcher(llm, "classify", _margins, limits, StepHealth(share.device))
    return BatchingScorer(checkpoint.format, batcher, info, checkpoint.sign)


def pooling_arguments(checkpoint: Checkpoint, limits: BatchLimits) -> dict[str, Any]:
    layout = checkpoint.format
    if layout.family == "kalm":
        raise LoadError("vLLM cannot run KaLM's architecture. Use `backend: transformers`")
    if isinstance(layout, CrossEncoderFormat) and layout.joins_texts and layout.ends_with_padding:
        raise LoadError(
            "each pair ends in the `pad_token_id` of config.json, which the model's head skips and "
            "vLLM would read. Use `backend: transformers`"
        )
    arguments = batch_arguments(limits, layout.max_length)
    if isinstance(layout, Qwen3Format) and not checkpoint.is_classifier:
        _check_plain_head(checkpoint.config)
        # vLLM makes a classifier out of the two rows of the language model's head.
        classifier = checkpoint.config.architectures[0].removesuffix("CausalLM")
        arguments["hf_overrides"] = {
            "architectures": [f"{classifier}SequenceClassification"],
            "classifier_from_token": layout.answers,
            "is_original_qwen3_reranker": True,
            "method": "from_2_way_softmax",  # which the line above implies for Qwen3 alone
        }
    return arguments


def _check_plain_head(config: Any) -> None:
    text = config.get_text_config()
    odd = [key for key, plain in _PLAIN_HEAD.items() if getattr(text, key, None) not in plain]
    if odd or config.model_type in _BIASED_HEADS:
        key = odd[0] if odd else "model_type"
        raise LoadError(
            f"vLLM would read the head's weights alone, without what `{key}` "
            "in config.json adds. Use `backend: transformers`"
        )


def _margins(outputs: list[Tensor], _: Sequence[EncodedPair]) -> list[float]:
    rows = [logits.tolist() for logits in outputs]
    return [row[0] if len(row) == 1 else row[1] - row[0] for row in rows]
