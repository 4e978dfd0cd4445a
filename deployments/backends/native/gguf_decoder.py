"""A Q8_0 GGUF file of the Llama or Qwen family, on Fleetserve's own CPU kernels.

The weights stay as the file's 8-bit codes. Activations are rounded to 16 bits where llama.cpp has
8, and the KV cache is float32. A setting or a tensor that it would not compute with is refused,
never ignored.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import silu

from deployments.backends.llama.model import LlamaModel, rehearse
from deployments.backends.llama.tokenizer import LlamaTokenizer
from deployments.backends.native.gguf_file import GgufFile
from deployments.engine.interfaces import LoadedModel
from deployments.engine.loop import BatchingEngine
from deployments.errors import LoadError
from deployments.executors.batch import Batch
from deployments.executors.fused_layers import FusedLayers, Layer
from deployments.executors.packed_linear import PackedLinear, Packer, why_not_packed
from deployments.executors.runner import PagedRunner
from deployments.executors.trial import Trial
from deployments.files.sources import Source
from deployments.kernels.cpu.build import load_kernels
from deployments.protocol.model_info import TextInfo
from deployments.protocol.specs import Share, TextSpec

_HARMLESS_KEYS = {"vocab_size", "rope.scaling.original_context_length", "rope.scaling.finetuned"}


def load(spec: TextSpec, share: Share, path: Path, *other_parts: Path) -> LoadedModel:
    rehearse(path, *other_parts)
    model = GgufDecoder(path, *other_parts)
    trial = Trial.of_forward(model.unfused, model.vocab_size, exact=False)
    forward, report = trial.choose(model, model.unfused)
    tokenizer = LlamaTokenizer(LlamaModel(path, "cpu", vocabulary_only=True))
    runner = PagedRunner(forward, model.vocab_size, share.kv_tokens, "cpu")
    info = replace(
        model.info,
        model_path=Source.of(spec).public_name(spec.source),
        kernels=report.kernels,
        kernels_reason=report.reason,
        batches=True,
    )
    return LoadedModel(BatchingEngine(runner, tokenizer, share), tokenizer, model.vocab_size, info)


class GgufDecoder:
    def __init__(self, path: Path, *other_parts: Path) -> None:
        if (reason := why_not_packed()) or not (kernels := load_kernels()):
            raise LoadError(f"native cannot run GGUF here: {reason}. Use `backend: llama_cpp`")
        try:
            self._read(GgufFile([path, *other_parts]), Packer(kernels))
        except (ValueError, KeyError, EOFError, ZeroDivisionError) as error:
            cause = f"it has no {error.args[0]}" if isinstance(error, KeyError) else error
            raise LoadError(
                f"native cannot run {path}: {cause}. Use `backend: llama_cpp`"
            ) from None

    def __call__(self, batch: Batch) -> Tensor:
        x, rotation = self._embed(batch)
        return self._head(self._norm(self._fused.decode(x, batch, rotation)))

    def unfused(self, batch: Batch) -> Tensor:
        """The same in torch, but for the matrix products."""
        x, (cos, sin) = self._embed(batch)

        def rotated(heads: Tensor, norm: nn.Module | None) -> Tensor:
            heads = norm(heads) if norm else heads
            first, second = heads.chunk(2, dim=-1)
            return heads * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]

        for index, layer in enumerate(self._layers):
            normed = layer.attention_norm(x)
            query, key, value = (
                p(normed).unflatten(1, (-1, cos.shape[1])) for p in layer.projections
            )
            query, key = rotated(query, layer.query_norm), rotated(key, layer.key_norm)
            x = x + layer.output(batch.attend(index, query, key, value).flatten(1))
            normed = layer.mlp_norm(x)
            x = x + layer.down(silu(layer.gate(normed)) * layer.up(normed))
        return self._head(self._norm(x[batch.logit_rows]))

    def _embed(self, batch: Batch) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """[tokens, width], and the cos and sin of the rotary embedding."""
        groups = self._embedding[batch.token_ids.numpy()]
        x = torch.from_numpy(groups["codes"] * groups["scale"].astype(np.float32)[..., None])
        angles = (batch.positions[:, None] * self._frequencies).repeat(1, 2)
        return x.flatten(1), (angles.cos(), angles.sin())

    def _read(self, file: GgufFile, packer: Packer) -> None:
        setting: Callable[..., Any] = file.settings.pop
        width, inner = setting("embedding_length"), setting("feed_forward_length")
        heads, epsilon = (
            setting("attention.head_count"),
            setting("attention.layer_norm_rms_epsilon"),
        )
        kv_heads = setting("attention.head_count_kv", heads)
        size = setting("attention.key_length", width // heads)
        if heads % kv_heads or size % 2:
            raise ValueError(f"{heads} heads of {size} cannot share {kv_heads} keys")
        for key in ("attention.value_length", "rope.dimension_count"):
            if setting(key, size) != size:
                raise ValueError(f"its {key} is not the size of a head")

        def norm(name: str, length: int = width) -> nn.Module:
            module = nn.RMSNorm(length, epsilon)
            module.weight.data = file.vector(f"{name}.weight", length)
            return module

        def linear(name: str, rows: int, columns: int, rotates: bool = False) -> PackedLinear:
            order = np.arange(rows)
            if rotates and file.architecture == "llama":  # its pairs are neighbours, not halves
                order = order.reshape(-1, size // 2, 2).swapaxes(1, 2).ravel()
            has_bias = f"{name}.bias" in file.tensors
            bias = file.vector(f"{name}.bias", rows)[order] if has_bias else None
            return _pack(packer, file.matrix(f"{name}.weight", rows, columns)[order], bias)

        def layer(block: str) -> Layer:
            norms_heads = file.architecture == "qwen3"
            return Layer(
                projections=(
                    linear(f"{block}.attn_q", heads * size, width, rotates=True),
                    linear(f"{block}.attn_k", kv_heads * size, width, rotates=True),
                    linear(f"{block}.attn_v", kv_heads * size, width),
                ),
                output=linear(f"{block}.attn_output", width, heads * size),
                gate=linear(f"{block}.ffn_gate", inner, width),
                up=linear(f"{block}.ffn_up", inner, width),
                down=linear(f"{block}.ffn_down", width, inner),
                attention_norm=norm(f"{block}.attn_norm"),
                mlp_norm=norm(f"{block}.ffn_norm"),
                query_norm=norm(f"{block}.attn_q_norm", size) if norms_heads else None,
                key_norm=norm(f"{block}.attn_k_norm", size) if norms_heads else None,
            )

        self.vocab_size, layer_count = file.vocab_size, setting("block_count")
        self.info = TextInfo(
            n_layer=layer_count,
            n_head=heads,
            n_embd=width,
            block_size=setting("context_length"),
            parameters=sum(tensor.elements for tensor in file.tensors.values()),
        )
        self._layers = [layer(f"blk.{index}") for index in range(layer_count)]
        self._fused = FusedLayers(self._layers, heads, "silu", epsilon)
        # A copy, so that the file is unmapped.
        self._embedding = file.matrix("token_embd.weight", self.vocab_size, width).copy()
        self._norm = norm("output_norm")
        is_tied = "output.weight" not in file.tensors
        self._head = (
            _pack(packer, self._embedding) if is_tied else linear("output", self.vocab_size, width)
        )
        self._frequencies = _frequencies(file, size)
        if unread := sorted({*file.tensors, *file.settings} - _HARMLESS_KEYS):
            raise ValueError(f"it has {unread[0]}")


def _pack(packer: Packer, groups: NDArray[Any], bias: Tensor | None = None) -> PackedLinear:
    codes, scales = (np.ascontiguousarray(groups[field]) for field in ("codes", "scale"))
    return packer.pack(torch.from_numpy(codes).flatten(1), bias, torch.from_numpy(scales))


def _frequencies(file: GgufFile, size: int) -> Tensor:
    """The angle by which each pair of a head turns from one position to the next."""
    frequencies = 1 / file.settings.pop("rope.freq_base", 1e4) ** (torch.arange(0, size, 2) / size)
    if "rope_freqs.weight" in file.tensors:  # Llama 3's scaling
        frequencies /= file.vector("rope_freqs.weight", size // 2)
    scaling = file.settings.pop("rope.scaling.type", "linear")
    factor = file.settings.pop("rope.scaling.factor", 1) or 1
    if scaling not in ("none", "linear"):
        raise ValueError(f"its rope scaling is {scaling}")
    return frequencies / factor if scaling == "linear" else frequencies
