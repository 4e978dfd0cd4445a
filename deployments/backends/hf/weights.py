"""Loads a transformers model's weights onto the replica's device, quantised as its spec asks."""

import logging
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from deployments.backends.hf.descriptor import EXPANDED_TYPES, missing_libraries
from deployments.backends.hf.multi_gpu import quantize_across
from deployments.backends.hf.quantized import (
    FP8_METHODS,
    TENSOR_SCALES,
    check_method,
    check_quantization,
    check_whole_blocks,
    quantization_of,
)
from deployments.backends.hf.tensor_check import check_headers, check_report
from deployments.backends.hf.text_only import text_only_class
from deployments.errors import LoadError
from deployments.executors.packed_linear import why_no_products
from deployments.executors.quantization import quantize
from deployments.files.adapters import ADAPTER_FOLDER, with_adapter_apart
from deployments.files.quantized_config import with_side_file
from deployments.files.sources import Source
from deployments.files.stored_tensors import StoredTensors
from deployments.protocol.specs import BaseSpec, Share
from deployments.sizing.backend_descriptor import CHECKPOINT_TYPES

logger = logging.getLogger(__name__)

_ERROR_CHARACTERS = 300


def load_pretrained(
    auto_class: Any, folder: Path, spec: BaseSpec, share: Share, quantizes: bool = True
) -> Any:
    """The model in eval mode. A checkpoint is refused unless its tensors are just the model's.

    A PEFT adapter is merged, and a multimodal text generator comes without its towers. The model
    has `is_quantized`. Without `quantizes` it stays as floats, on the CPU.
    """
    with _explaining_errors(spec):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
        _add_side_file(config, folder, spec)
    stored = _stored_quantization(config, spec)
    scheme = spec.quantization if quantizes and not stored else None
    spread = share.device == "cuda" and share.num_gpus > 1
    # The share is sized for the quantised weights, so the floats must stay off the GPU.
    device_map = "cpu" if scheme or not quantizes else "auto" if spread else share.device
    with _explaining_errors(spec):
        model = _read_model(auto_class, folder, config, spec, share, device_map)
    model.eval().requires_grad_(False)
    if scheme and spread:
        quantize_across(model, scheme, int(share.num_gpus))
    elif scheme:
        is_for_c = (share.device, share.kernels) == ("cpu", "auto") and not why_no_products()
        quantize(model, scheme, share.device, is_for_c)
        model.to(share.device)
    model.is_quantized = bool(scheme or (stored and stored not in EXPANDED_TYPES))
    return model


def check_pretrained(auto_class: Any, folder: Path, spec: BaseSpec) -> None:
    """Raises what `load_pretrained` would of a float checkpoint's tensors, without reading them."""
    with _explaining_errors(spec):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
        stored = read_headers(folder, spec)
        quantization = quantization_of(config)
        check_method(quantization, stored)
        check_quantization(quantization, stored)
        if not (spec.trust_remote_code or quantization):
            check_headers(auto_class, config, stored)


def read_headers(folder: Path, spec: BaseSpec) -> StoredTensors:
    """Of the weight file that `source` names, or else of the folder's own."""
    named = Path(spec.source).name
    try:
        return StoredTensors.read(
            Source(folder, file=named if (folder / named).is_file() else None)
        )
    except LoadError as error:
        raise LoadError(f"transformers cannot load {spec.source}: {error}") from error


def _read_model(
    auto_class: Any, folder: Path, config: Any, spec: BaseSpec, share: Share, device_map: str
) -> PreTrainedModel:
    dtype = getattr(torch, share.dtype)
    folder, quantization = with_adapter_apart(folder), quantization_of(config)
    stored = read_headers(folder, spec)
    check_method(quantization, stored)
    check_quantization(quantization, stored)
    options = _choose_files(stored, config)
    if quantization.get("quant_method") in FP8_METHODS:
        check_whole_blocks(quantization, stored)
        if not any(name.endswith("_scale_inv") for name in stored.infos):
            options["key_mapping"] = TENSOR_SCALES
    if expands := quantization.get("quant_method") in EXPANDED_TYPES:
        quantization["dequantize"] = True
    adapter = folder / ADAPTER_FOLDER
    text_only = auto_class is AutoModelForCausalLM and text_only_class(config)
    if adapter.is_dir():
        # Late, because peft is slow to import.
        from deployments.backends.hf.adapter import is_for_multimodal_class, merge_adapter

        if text_only and not is_for_multimodal_class(adapter):
            text_only = None
    if not text_only:
        options["trust_remote_code"] = spec.trust_remote_code
    model, report = (text_only or auto_class).from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        device_map=device_map,
        use_kernels=False,  # or it fetches code from the hub, and runs it
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # the report has them, and transformers' error does not
        **options,
    )
    check_report(report, auto_class, config, stored)
    if expands:  # to bfloat16, whatever was asked for
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
    if adapter.is_dir():
        model = merge_adapter(model, adapter)
    return model


def _choose_files(stored: StoredTensors, config: Any) -> dict[str, Any]:
    """Has transformers read the weight file that `source` names, and not the folder's usual one."""
    named, files = stored.source.file, {*stored.files.values()}
    if named and files == {named} and named.endswith(".safetensors"):
        config.transformers_weights = named
    elif named and (named == "pytorch_model.bin" or named.startswith("pytorch_model-0")):
        return {"use_safetensors": False}
    elif named and files == {named}:
        raise LoadError(
            f"transformers cannot read {named} in {stored.source}. Rename it to pytorch_model.bin"
        )
    return {}


@contextmanager
def _explaining_errors(spec: BaseSpec) -> Iterator[None]:
    """Some of transformers' messages list every architecture. The log keeps the whole text."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        logger.warning("transformers cannot load %s", spec.source, exc_info=True)
        cause = textwrap.shorten(str(error) or type(error).__name__, _ERROR_CHARACTERS)
        raise LoadError(f"transformers cannot load {spec.source}: {cause}") from error


def _add_side_file(config: Any, folder: Path, spec: BaseSpec) -> None:
    """transformers does not read quantize_config.json."""
    if not quantization_of(config):
        stored = read_headers(with_adapter_apart(folder), spec)
        if completed := with_side_file({}, stored.source, stored.infos):
            config.quantization_config = completed["quantization_config"]


def _stored_quantization(config: Any, spec: BaseSpec) -> str | None:
    """How the checkpoint is quantised already, once it is clear that this can be served."""
    stored = quantization_of(config).get("quant_method")
    wanted = spec.quantization
    if stored and wanted not in (None, stored):
        raise LoadError(f"{spec.source} is {stored} already, and cannot become {wanted}")
    if wanted in CHECKPOINT_TYPES and not stored:
        raise LoadError(f"{wanted} needs a checkpoint quantised that way, and {spec.source} is not")
    if missing := missing_libraries(stored):
        needed = "Fleetserve with its `gptq` extra" if stored in CHECKPOINT_TYPES else "that"
        raise LoadError(
            f"{spec.source} is {stored}, which transformers reads with {' and '.join(missing)}. "
            f"Install {needed}, or set `backend: vllm`"
        )
    return stored
