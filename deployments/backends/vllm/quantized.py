"""What vLLM must be told of a quantised checkpoint, and what it would find out too late."""

from collections.abc import Collection

import torch

from deployments.backends.vllm.descriptor import DESCRIPTOR
from deployments.errors import LoadError
from deployments.files.quantized_config import Layout, Scheme, with_side_file
from deployments.files.sources import Source
from deployments.files.stored_tensors import StoredTensors, is_harmless

_PARTS = {
    "gptq": ("qweight", "scales", "qzeros"),
    "gptq_v2": ("qweight", "scales", "qzeros"),
    "awq": ("qweight", "scales", "qzeros"),
    "pack-quantized": ("weight_packed", "weight_scale"),
    "int-quantized": ("weight", "weight_scale"),
    "float-quantized": ("weight", "weight_scale"),
}
_MARKS = {part for parts in _PARTS.values() for part in parts} - {"weight"}


def side_file_arguments(source: Source) -> dict[str, str]:
    """vLLM looks for quantize_config.json only if it is given the method."""
    config = source.read_json("config.json") if "config.json" in source.list_files() else {}
    completed = with_side_file(config, source, StoredTensors.read(source).infos)
    if completed is config:
        return {}
    return {"quantization": completed["quantization_config"]["quant_method"]}


def check_layers(scheme: Scheme, stored: StoredTensors) -> None:
    """Raises LoadError if a layer lacks its codes or scales, which vLLM leaves uninitialised."""
    for name, info in stored.infos.items():
        module, _, part = name.rpartition(".")
        is_coded = part == "weight" and info.dtype.startswith(("I8", "F8")) and "embed" not in name
        is_quantized = is_coded or part in _MARKS
        layout = scheme.layout_of(module) if is_quantized and not is_harmless(name, {}) else None
        for needed in _parts(layout) if layout else ():
            if f"{module}.{needed}" not in stored.infos:
                raise LoadError(
                    f"{stored.file_of(name)} has {name} but no {module}.{needed}. Download the "
                    "checkpoint again, or use the config.json that it was saved with"
                )


def check_cpu(layouts: Collection[Layout]) -> None:
    """Without this kernel vLLM loads the model, and then fails every request."""
    is_packed = any(each.packing not in ("int-quantized", "float-quantized") for each in layouts)
    is_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
    if is_packed and is_avx2 and "cpu" in DESCRIPTOR.installed_devices():
        raise LoadError(
            "vLLM's kernel for 4-bit weights needs AVX-512, which this CPU lacks. "
            "Use `backend: transformers`"
        )


def _parts(layout: Layout) -> tuple[str, ...]:
    parts = _PARTS[layout.packing]
    has_zero_points = "weight_scale" in parts and not layout.is_symmetric
    return (*parts, "weight_zero_point") if has_zero_points else parts
