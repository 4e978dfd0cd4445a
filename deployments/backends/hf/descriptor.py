"""What the plan knows of transformers."""

from deployments.sizing.backend_descriptor import CHECKPOINT_TYPES, INTEGER_TYPES
from deployments.sizing.model_shape import ModelShape
from deployments.sizing.torch_memory import TorchBackend
from deployments.specs import ModelSpec


class Transformers(TorchBackend):
    loaders = {"generate": "generate", "score": "score", "embed": "embed"}
    quantizations = INTEGER_TYPES | CHECKPOINT_TYPES
    reranker_families = frozenset({"cross_encoder", "qwen3", "kalm"})

    def spans_gpus(self, spec: ModelSpec, shape: ModelShape, gpus: int) -> bool:
        return gpus == 1 or spec.task == "generate"


DESCRIPTOR = Transformers()
