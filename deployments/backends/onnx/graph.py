"""Exports a causal LM as a graph that runs one engine step, on a pool of KV cells.

The step is one flat run of tokens, so nothing is padded for the matrix products. The graph is the
model's own forward pass, traced by torch.onnx; only attention is written here.

    token_ids, positions   [tokens]
    logit_rows             [rows]: the tokens whose logits are wanted
    new_cells              [tokens, 1]: where their keys and values go
    groups                 [groups, 15]: runs of tokens that attend together (see _ATTEND)
    cells                  each group's [sequences, length] cells to read, end to end
    mask.W                 each group's [sequences, 1, queries, length], end to end, for a sliding
                           window of W tokens, or 0 for none
    pool.N                 [cells, width]: keys and values, layer by layer

The outputs are `logits` and each `pool.N.written`, to be bound to the memory of `pool.N`.
"""

from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass
from torch import Tensor, nn
from torch.onnx.ops import symbolic

from deployments.backends.hf.shared_attention import forward_batch, use_shared_attention
from deployments.backends.onnx.export import OPSET, save, trace
from deployments.errors import LoadError

# Each turn of the loop is one group. `none` is a [0, width] tensor to append their results to.
_ATTEND = f"""
<domain: "fleetserve", opset_import: ["": {OPSET}]>
Attend <heads, kv_heads, scale> (query, keys, values, groups, turns, cells, mask, none) => (out) {{
    fields = Constant <value_ints = [1, 1, 3, 1, 1, 2, 1, 1, 4]> ()
    out = Loop (turns, , none) <body = group (int64 turn, bool more, done) => (bool again, all) {{
        row = Gather (groups, turn)
        q_from, q_to, q_shape, c_from, c_to, c_shape, m_from, m_to, m_shape = Split (row, fields)
        q_flat = Slice (query, q_from, q_to)
        c_flat = Slice (cells, c_from, c_to)
        m_flat = Slice (mask, m_from, m_to)
        q = Reshape (q_flat, q_shape)
        c = Reshape (c_flat, c_shape)
        m = Reshape (m_flat, m_shape)
        k = Gather (keys, c)
        v = Gather (values, c)
        mixed = Attention <
            q_num_heads: int = @heads, kv_num_heads: int = @kv_heads, scale: float = @scale
        > (q, k, v, m)
        part = Flatten <axis = 2> (mixed)
        all = Concat <axis = 0> (done, part)
        again = Identity (more)
    }}>
}}
"""
GROUP_FIELDS = 15


def export_decoder(model: Any, path: Path) -> None:
    """Takes the model over."""
    use_shared_attention(model)
    survey: Any = _Survey()
    try:
        with torch.no_grad():
            forward_batch(model, survey)
    except NotImplementedError as error:
        raise LoadError(f"onnx cannot run this model: {error}") from error

    def ids(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64)

    inputs = {
        "token_ids": (ids(5), {0: "tokens"}),
        "positions": (ids(5), {0: "tokens"}),
        "logit_rows": (ids(3), {0: "rows"}),
        "new_cells": (ids(5, 1), {0: "tokens"}),
        "groups": (ids(2, GROUP_FIELDS), {0: "groups"}),
        "cells": (ids(7), {0: "reads"}),
    }
    for window in sorted(survey.windows):
        inputs[f"mask.{window}"] = torch.zeros(11, dtype=model.dtype), {0: "scores"}
    pools = [f"pool.{index}" for index in range(len(survey.widths))]
    for name, width in zip(pools, survey.widths, strict=True):
        inputs[name] = torch.zeros(13, width, dtype=model.dtype), {0: "cells"}
    outputs = ["logits", *(f"{name}.written" for name in pools)]
    graph = trace(_Step(model, list(inputs)), inputs, outputs)
    attend = ir.serde.deserialize_function(onnx.parser.parse_function(_ATTEND))
    graph.functions[attend.identifier()] = attend
    InlinePass()(graph)
    save(graph, path)


class _Survey:
    """Stands in for a Batch, to learn what the layers store and which masks they need."""

    def __init__(self) -> None:
        self.token_ids = self.positions = self.logit_rows = torch.arange(2)
        self.widths: list[int] = []
        self.windows: set[int] = set()

    def attend(self, *arguments: Any, **extras: Any) -> Tensor:
        _, query, key, value, _, window = arguments
        if any(extra is not None for extra in extras.values()):
            raise NotImplementedError("its attention has a cap, sinks or chunks")
        self.widths += [key[0].numel(), value[0].numel()]
        self.windows.add(window or 0)
        return query.new_zeros(*query.shape[:2], value.shape[2])


class _TracedBatch:
    """Stands in for a Batch while the model is traced."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        self.token_ids, self.positions = inputs["token_ids"], inputs["positions"]
        self.logit_rows = inputs["logit_rows"]
        self.written: list[Tensor] = []
        self._inputs = inputs
        self._turns = torch.scalar_tensor(inputs["groups"].shape[0], dtype=torch.int64)

    def attend(
        self,
        _: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: Any,
        window: int | None,
        **__: None,
    ) -> Tensor:
        tokens, heads, head_size = query.shape
        width = heads * value.shape[2]
        groups, cells, mask = (self._inputs[n] for n in ("groups", "cells", f"mask.{window or 0}"))
        stored = self._write(key), self._write(value)
        out = symbolic(
            "fleetserve::Attend",
            (query, *stored, groups, self._turns, cells, mask, query.new_zeros(0, width)),
            {"heads": heads, "kv_heads": key.shape[1], "scale": float(scale or head_size**-0.5)},
            dtype=query.dtype,
            shape=(tokens, width),
            version=1,
        )
        return out.unflatten(1, (heads, -1))

    def _write(self, states: Tensor) -> Tensor:
        pool = self._inputs[f"pool.{len(self.written)}"]
        operands = pool, self._inputs["new_cells"], states.flatten(1)
        self.written.append(symbolic("ScatterND", operands, dtype=pool.dtype, shape=pool.shape))
        return self.written[-1]


class _Step(nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self._names = names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        batch: Any = _TracedBatch(dict(zip(self._names, inputs, strict=True)))
        return forward_batch(self.model, batch).float(), *batch.written
