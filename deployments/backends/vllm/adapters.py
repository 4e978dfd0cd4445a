"""Adapters on vLLM's own LoRA support, which has a fixed number of slots of one rank."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from json import dumps
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from deployments.adapters.base import AdapterBase
from deployments.adapters.loader import AdapterHost
from deployments.adapters.lora import Lora
from deployments.adapters.modules import HEAD
from deployments.adapters.peft_config import OWN_MODEL
from deployments.errors import LoadError
from deployments.files.names import ADAPTER_CONFIG
from deployments.models.registry import own_name
from deployments.protocol.specs import Share, TextSpec
from deployments.sizing.adapter_memory import adapter_bytes, pool_bytes
from deployments.sizing.model_shape import read_shape

_RANK = 64  # vLLM's own default of 16 would refuse many


@dataclass(frozen=True)
class VllmAdapter:
    """The arguments of vLLM's LoRARequest."""

    lora_name: str
    lora_int_id: int
    lora_path: str


class VllmAdapters:
    def __init__(self, spec: TextSpec, share: Share) -> None:
        shape = read_shape(spec)
        self._rank = spec.engine_args.get("max_lora_rank", _RANK)
        self._slot_bytes = adapter_bytes(shape, share, self._rank)
        fitting = max(1, pool_bytes(spec, shape, share) // self._slot_bytes)
        self._slots = spec.engine_args.get("max_loras", min(fitting, share.max_concurrency))
        base, room_bytes = AdapterBase(spec, shape.description), self._slots * self._slot_bytes
        self.host = AdapterHost(base, room_bytes, self._size_bytes, self._load)
        self._ids = count(1)

    def engine_arguments(self) -> Mapping[str, Any]:
        return {"enable_lora": True, "max_loras": self._slots, "max_lora_rank": self._rank}

    def _size_bytes(self, lora: Lora) -> int:
        for each in lora.layout.updates:
            if each.rank > self._rank:
                raise LoadError(
                    f"its rank of {each.rank} is over vLLM's {self._rank}. Raise `max_lora_rank` "
                    "in the model's `engine_args`"
                )
            if each.module.is_table or own_name(each.name) == HEAD or ".experts." in each.name:
                raise LoadError(f"on vLLM it cannot adapt {each.name} unmerged. {OWN_MODEL}")
        return self._slot_bytes

    def _load(self, lora: Lora, scratch: Path) -> VllmAdapter:
        """vLLM has one scale for all modules, so it gets a copy in which B has each one's own."""
        tensors = {}
        for update, a, b in lora.stored():
            name = f"base_model.model.{update.name}"
            tensors[f"{name}.lora_A.weight"] = np.ascontiguousarray(a)
            tensors[f"{name}.lora_B.weight"] = b * np.float32(update.scale)
        rank = max(each.rank for each in lora.layout.updates)
        targets = sorted({each.name.rpartition(".")[2] for each in lora.layout.updates})
        (folder := scratch / "vllm").mkdir()
        (folder / lora.file.name).write_bytes(save(tensors))
        config = {"r": rank, "lora_alpha": rank, "target_modules": targets}
        (folder / ADAPTER_CONFIG).write_text(dumps(config))
        return VllmAdapter(f"adapter-{(number := next(self._ids))}", number, str(folder))
