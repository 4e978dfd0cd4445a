"""The C executor: all of a description's blocks as one call to kernels/cpu/model.c.

Run in torch, a layer makes about fifty small calls, which in a small model's decode step take
longer than its products. Activations are float32, whatever the dtype of weights and KV.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from deployments.adapters.lora import Lora
from deployments.engine.interrupt import check_interrupt, current_interrupt
from deployments.executors.attention.cpu import layout_of
from deployments.executors.batch import Batch
from deployments.executors.checkpoint import Checkpoint
from deployments.executors.executor import Executor, Layer
from deployments.executors.low_rank import AdapterWeights
from deployments.executors.packed_linear import PackedLinear, Packer
from deployments.executors.packed_low_rank import AdapterPacker, step_fields
from deployments.executors.torch_layers import bias_by_distance
from deployments.executors.weight_memory import Held
from deployments.kernels.cpu.attention import FORMATS
from deployments.kernels.cpu.build import ffi, pointer
from deployments.models import description as d
from deployments.models.scratch import scratch_widths

_KINDS = {
    d.Attention: "ATTENTION",
    d.ShortConv: "SHORT_CONV",
    d.DeltaNet: "DELTA_NET",
    d.Mlp: "MLP",
    d.Experts: "EXPERTS",
    d.Parallel: "PARALLEL",
}


class CompiledExecutor(Executor):
    """Several threads may run whole sequences at once."""

    def __init__(self, checkpoint: Checkpoint, packer: Packer, slots: int = 0) -> None:
        self._packer, self._kernels = packer, packer.kernels
        self._packed: dict[d.Matrix, PackedLinear] = {}
        self._indexes: dict[d.Matrix, int] = {}  # of the blocks' matrices, in the order of use
        super().__init__(checkpoint, torch.float32, "cpu", slots)
        description = self.description
        self._structs: list[Any] = []  # C holds only their addresses
        self._model = ffi.new(
            "Model *",
            {
                "blocks": self._array("Block", description.blocks, checkpoint),
                "count": len(description.blocks),
                "width": description.width,
                "causal": description.causal,
                **({"norm": self._in_c(description.norm, checkpoint)} if description.norm else {}),
            },
        )
        self._files = list(checkpoint.reader.held())
        self._like_keys = {
            each.cache: torch.empty(0, each.kv_heads, each.size, dtype=checkpoint.dtype)
            for each in description.bodies(d.Attention)
        }
        uses_dot = packer.dot_products and checkpoint.dtype is torch.bfloat16
        self._cache_format = "BF16_DOT" if uses_dot else FORMATS[checkpoint.dtype]
        self._state_shapes = dict(_state_shapes(description))
        self._widths = scratch_widths(description)
        self._bound_count = sum(len(each.mlps) + 1 for each in description.bodies(d.Experts))
        self._idle_scratch: list[dict[str, Tensor]] = []
        self._adapters = AdapterPacker(self._kernels, self._indexes, checkpoint.dtype)

    def held(self) -> Iterable[Held]:
        scratch = (tensor for each in self._idle_scratch for tensor in each.values())
        return [self._packer.memory, *self._files, *scratch]

    def adapter_bytes(self, lora: Lora) -> int:
        return self._adapters.size_bytes(lora)

    def load_adapter(self, lora: Lora) -> AdapterWeights:
        return self._adapters.pack(lora)

    def _linear(self, checkpoint: Checkpoint, matrix: d.Matrix) -> Layer:
        return self._pack(checkpoint, matrix).forward

    def _table(self, checkpoint: Checkpoint, matrix: d.Matrix) -> Layer:
        head = self._packed.get(matrix)
        if head and head.data.is_floating_point() and not head.struct["row_bytes"]:
            return head.rows
        weights = checkpoint.table(matrix)
        if not weights.is_mapped:
            weights = replace(weights, data=self._packer.memory.keep(weights.data))
        if weights.is_float:
            return lambda ids: weights.data.index_select(0, ids)
        return lambda ids: weights[ids].floats()

    def _run_blocks(
        self, x: Tensor, batch: Batch, rotations: list[Tensor], per_layer: Tensor | None
    ) -> Tensor:
        sequences, x = batch.sequences, x.contiguous()
        layout = layout_of(sequences)
        arrays = {
            "sequences": ffi.new(
                "Sequence[]", [(s.rows.start, s.num_tokens, s.slot, s.start) for s in sequences]
            ),
            "rotations": ffi.new("float *[]", [*map(pointer, rotations)]),
        }
        step = ffi.new("Step *", {"rows": len(x), "spans": layout.spans})
        step.wanted_count, step.sequence_count = len(batch.logit_rows), len(sequences)
        tensors = {"x": x, "wanted": batch.logit_rows, "per_layer_inputs": per_layer}
        if batch.deepstack is not None:
            tensors["deepstack"], step.deepstack_layers = batch.deepstack, len(batch.deepstack)
        if batch.adapters:
            tensors |= step_fields(batch.adapters, len(x), batch.logit_rows)
        if pool := batch.pool:
            layers = {i: pool.layer(i, like, like) for i, like in self._like_keys.items()}
            cache = {2 * i + j: each for i, both in layers.items() for j, each in enumerate(both)}
            states = {i: self.states.tensor(i, *shape) for i, shape in self._state_shapes.items()}
            arrays |= {"cache": _pointers("void", cache), "states": _pointers("float", states)}
            tensors["new_cells"], step.cache_cells = batch.new_cells, pool.kv_tokens
            step.cache_format = getattr(self._kernels, self._cache_format)
        if interrupt := current_interrupt():
            step.interrupt = ffi.cast("char *", interrupt.address)
        with self._scratch(len(x)) as scratch:
            addresses = {name: pointer(each) for name, each in (tensors | scratch).items()}
            for name, address in (addresses | arrays).items():
                setattr(step, name, address)
            self._kernels.run_model(self._model, step, torch.get_num_threads())
        check_interrupt()
        return x[: len(batch.logit_rows)]

    @contextmanager
    def _scratch(self, rows: int) -> Iterator[dict[str, Tensor]]:
        """It is kept for the next step, since fresh pages are slow."""
        try:
            scratch = self._idle_scratch.pop()
        except IndexError:  # another thread has it
            scratch = {}
        if not scratch or len(scratch["normed"]) < rows:
            scratch.clear()
            scratch |= {name: torch.empty(rows, width) for name, width in self._widths.items()}
            scratch["expert_bounds"] = torch.empty(self._bound_count)
        yield scratch
        self._idle_scratch.append(scratch)

    # From the description to the structs of abi.h, which have the same fields.

    def _in_c(self, part: Any, checkpoint: Checkpoint) -> Any:
        def keep(tensor: Tensor) -> Any:
            return pointer(self._packer.memory.keep(tensor))

        match part:
            case d.Matrix():
                index = self._indexes.setdefault(part, len(self._indexes))
                return self._pack(checkpoint, part).struct | {"index": index}
            case d.Vector():
                return keep(checkpoint.vector(part))
            case d.Rotary():
                return self.rotaries.index(part), len(part.frequencies), part.interleaved
            case d.PositionBias():
                return keep(bias_by_distance(part, checkpoint)), len(part.buckets) // 2
            case d.Norm():
                own = {"weight": keep(checkpoint.gain(part))}
            case d.Convolution():
                own = {"weight": keep(checkpoint.vector(part.weight).T)}
            case d.Mlp():
                index = -1 if part.per_layer_input is None else part.per_layer_input
                activation = getattr(self._kernels, part.activation.upper())
                own = {"activation": activation, "per_layer_input": index}
            case d.Experts():
                own = {"mlps": self._array("Mlp", part.mlps, checkpoint), "count": len(part.mlps)}
            case d.Parallel():
                blocks = self._array("Block", part.blocks, checkpoint)
                own = {"blocks": blocks, "count": len(part.blocks)}
            case d.Block(body):
                kind = getattr(self._kernels, _KINDS[type(body)])
                own = {"kind": kind, "body": self._array(type(body).__name__, [body], checkpoint)}
            case _ if is_dataclass(part):
                own = {}
            case _:
                return part
        names = (name for name, _ in ffi.typeof(type(part).__name__).fields if name not in own)
        values = {name: getattr(part, name) for name in names}
        return own | {k: self._in_c(v, checkpoint) for k, v in values.items() if v is not None}

    def _array(self, struct: str, parts: Iterable[Any], checkpoint: Checkpoint) -> Any:
        self._structs.append(ffi.new(f"{struct}[]", [self._in_c(p, checkpoint) for p in parts]))
        return self._structs[-1]

    def _pack(self, checkpoint: Checkpoint, matrix: d.Matrix) -> PackedLinear:
        weights = checkpoint.matrix(matrix)
        packed = self._packed[matrix] = self._packer.pack(weights)
        # A damaged scale shows in a product. This also brings a mapped file into memory.
        if not weights.is_float and not packed(torch.ones(1, matrix.inputs)).isfinite().all():
            raise checkpoint.damaged(f"{matrix.name}.weight")
        return packed


def _state_shapes(description: d.Description) -> Iterator[tuple[int, tuple[int, ...]]]:
    for mixer in (*description.bodies(d.ShortConv), *description.bodies(d.DeltaNet)):
        assert isinstance(mixer, d.ShortConv | d.DeltaNet)
        yield 2 * mixer.state, (mixer.convolution.taps - 1, mixer.convolution.channels)
        if isinstance(mixer, d.DeltaNet):
            yield 2 * mixer.state + 1, (mixer.value_heads, mixer.key_size, mixer.value_size)


def _pointers(kind: str, tensors: dict[int, Tensor]) -> Any:
    indexes = range(max(tensors, default=0) + 1)
    return ffi.new(f"{kind} *[]", [pointer(tensors.get(index)) for index in indexes])
