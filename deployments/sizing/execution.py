"""Chooses how a model runs, part by part. The plan, the loader and `/health` all read it."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from deployments.files.quantized_config import Unsupported, read_scheme
from deployments.models.description import Attention, Experts
from deployments.protocol.specs import Dtype, ModelSpec, Share
from deployments.sizing.gpu_fit import graph_obstacle
from deployments.sizing.model_shape import ModelShape

PLAIN = "the config sets `kernels: plain`"
NO_GRAPHS = "no CUDA graphs"


@dataclass(frozen=True)
class Execution:
    layers: Literal["c", "torch", "transformers"]  # one of our executors, or transformers' modules
    products: Literal["c", "torch"]
    attention: Literal["c", "triton", "torch"]
    dtype: Dtype
    reasons: tuple[str, ...] = ()  # why a part is not on the fastest path
    has_adapters: bool = False  # if so, a GPU checks their kernel and gives their steps graphs

    @property
    def is_described(self) -> bool:
        return self.layers != "transformers"

    def because(self, reason: str | None, **slower: Any) -> Self:
        reasons = (*self.reasons, reason) if reason else self.reasons
        return replace(self, reasons=reasons, **slower)

    def on_modules(self, reason: str) -> Self:
        text = f"its layers run on transformers' modules, because {reason}"
        return self.because(text, layers="transformers")

    def on_torch(self, reason: str) -> Self:
        """Without any kernel of ours."""
        layers = "torch" if self.is_described else self.layers
        return self.because(reason, layers=layers, products="torch", attention="torch")

    def info(self) -> dict[str, Any]:
        """The fields of a ModelInfo."""
        own = "triton" if self.attention == "triton" else "cpu" if self.products == "c" else "plain"
        parts = {name: getattr(self, name) for name in ("layers", "products", "attention", "dtype")}
        return {
            "kernels": own,
            "kernels_reason": "; ".join(self.reasons) or None,
            "execution": parts,
        }


def choose_execution(
    spec: ModelSpec,
    shape: ModelShape,
    share: Share,
    batching_obstacle: str | None = None,
    kernel_obstacle: str | None = None,
) -> Execution:
    """The first obstacle is that of transformers' modules. The second is the C kernels' here."""
    generates = spec.task == "generate"
    execution = Execution("c", "c", "c", share.dtype)
    if share.kernels == "plain":
        execution = execution.on_torch(PLAIN)
    elif share.device == "cpu":
        execution = execution.on_torch(kernel_obstacle) if kernel_obstacle else execution
    elif share.num_gpus > 1:
        execution = execution.on_torch("the model is spread over several GPUs")
    else:
        has_adapters = spec.adapters is not None
        execution = Execution("torch", "torch", "triton", share.dtype, has_adapters=has_adapters)

    is_plain = execution.attention == "torch"
    if is_plain and (not generates or share.num_gpus > 1):
        execution = replace(execution, layers="transformers")
    elif obstacle := _why_on_modules(spec, shape, share, execution):
        execution = execution.on_modules(obstacle)
    if not execution.is_described and (batching_obstacle or not generates):
        execution = replace(execution, attention="torch")
    has_graphs = generates and execution.attention == "triton"
    if has_graphs and (obstacle := graph_obstacle(shape, execution.is_described)):
        execution = execution.because(f"{NO_GRAPHS}: {obstacle}")
    return execution


def keeps_quantized(shape: ModelShape) -> bool:
    """Whether the C executor holds this checkpoint's weights as they are stored."""
    if shape.format == "gguf" or shape.quant_method == "mxfp4":
        return True
    try:
        return read_scheme(shape.config["quantization_config"]).stays_quantized
    except Unsupported:
        return False


def _why_on_modules(
    spec: ModelSpec, shape: ModelShape, share: Share, execution: Execution
) -> str | None:
    if not (description := shape.description):
        return shape.undescribed
    if spec.trust_remote_code and "auto_map" in shape.config:
        return "it comes with code of its own"
    if shape.quant_method and shape.format != "gguf":
        if execution.layers != "c":
            return f"only the C kernels read {shape.quant_method} weights"
        if obstacle := _scheme_obstacle(shape):
            return obstacle
    if share.device == "cuda" and description.bodies(Experts):
        return "those group its experts on a GPU"
    if spec.task != "generate":
        if share.max_context > (description.short_tokens or share.max_context):
            return "its rotary embedding changes with the length; a lower max_context avoids that"
        if share.device == "cuda" and description.is_recurrent:
            return "those batch its recurrent layers on a GPU"
        is_shared = any(each.key is None for each in description.bodies(Attention))
        return "its layers share their keys" if is_shared else None
    if not description.causal or not description.lm_head:
        return "it attends both ways"
    return None


def _scheme_obstacle(shape: ModelShape) -> str | None:
    if shape.quant_method == "mxfp4":
        return None if shape.model_type == "gpt_oss" else "only gpt-oss is read as MXFP4"
    try:
        read_scheme(shape.config["quantization_config"])
    except Unsupported as error:
        return str(error)
    return None
