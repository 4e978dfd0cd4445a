"""Quantises a model on its way from the CPU to several GPUs, so that none holds its floats."""

from typing import Any

from accelerate import dispatch_model, infer_auto_device_map

from deployments.executors.quantization import quantize
from deployments.protocol.specs import Quantization


def quantize_across(model: Any, scheme: Quantization, gpus: int) -> None:
    placement = even_placement(model, gpus)

    def device_of(layer: str) -> str:
        while layer not in placement:
            layer = layer.rpartition(".")[0]
        return f"cuda:{placement[layer]}"

    quantize(model, scheme, device_of)
    dispatch_model(model, placement)


def even_placement(model: Any, gpus: int) -> dict[str, int]:
    """The GPU of each module, by name: runs of whole layers, of about equal size."""
    total_bytes = model.get_memory_footprint()
    room = dict.fromkeys(range(gpus), total_bytes // gpus) | {gpus - 1: 2 * total_bytes}
    return infer_auto_device_map(model, room, list(model._no_split_modules or ()))
