"""Checks the files that vLLM is handed, for what its loader lets through.

It leaves a missing linear layer uninitialised, drops a bias that it has no place for and a tied
head that differs from the embedding, and reads no adapter.
"""

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)

from deployments.backends.hf.quantized import FP8_METHODS, check_quantization, quantization_of
from deployments.backends.hf.tensor_check import check_headers
from deployments.backends.hf.text_only import text_only_class
from deployments.backends.vllm.quantized import check_cpu, check_layers
from deployments.errors import LoadError
from deployments.files.quantized_config import scheme_of, with_side_file
from deployments.files.sources import Source
from deployments.files.stored_tensors import StoredTensors, refuse_adapter_beside
from deployments.files.tensor_headers import read_header
from deployments.files.transformers_catalog import is_known
from deployments.protocol.specs import ModelSpec

_INDEX = "model.safetensors.index.json"
# With one of these in `engine_args`, config.json no longer says what vLLM builds or reads.
_OVERRIDES = {"hf_overrides", "hf_config_path", "config_format", "load_format", "quantization"}


def check_files(spec: ModelSpec) -> None:
    """Raises LoadError. A model that only vLLM or its own code knows is left to vLLM's checks."""
    source = Source.of(spec)
    folder = source.fetch()
    refuse_adapter_beside(source)
    stored, stated = StoredTensors.read(source), source.read_json("config.json")
    _check_other_files(stored)
    runs_own_code = spec.trust_remote_code and "auto_map" in stated
    if runs_own_code or _OVERRIDES & {*spec.engine_args} or not is_known(stated.get("model_type")):
        return
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    stated = with_side_file(stated, source, stored.infos)
    quantization = quantization_of(config) or stated.get("quantization_config") or {}
    check_quantization(quantization, stored)
    scheme = scheme_of(stated)
    if scheme and quantization.get("quant_method") not in FP8_METHODS:  # checked just above
        check_layers(scheme, stored)
        check_cpu(scheme.layouts)
    if spec.task == "embed":
        auto_class, mapping = AutoModel, MODEL_MAPPING
    elif (config.architectures or [""])[0].endswith("ForSequenceClassification"):
        auto_class = AutoModelForSequenceClassification
        mapping = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    else:
        auto_class, mapping = AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING
        stored.check_tied_head(getattr(config, "tie_word_embeddings", False))
    is_built = type(config) in mapping or (spec.task == "generate" and text_only_class(config))
    if is_built and not quantization:
        check_headers(auto_class, config, stored)


def _check_other_files(stored: StoredTensors) -> None:
    """vLLM reads the files that the index lists, and with no index every safetensors file."""
    source, ours = stored.source, {*stored.files.values()}
    names = source.list_files()
    read = {name for name in names if name.endswith(".safetensors")}
    if _INDEX in names:
        read &= {*source.read_json(_INDEX).get("weight_map", {}).values()}
    for file in sorted(read - ours):
        if not stored.infos.keys().isdisjoint(read_header(source, file).tensors):
            raise LoadError(
                f"{source} has other weights for the same model in {file}, which vLLM would read "
                f"in place of {min(ours)}. Move that file away, or use `backend: transformers`"
            )
