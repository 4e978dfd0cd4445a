"""Whisper's encoder: a window's samples in, a state for each 20 ms out.

Its layers are a description for the C executor, or else transformers' modules.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.audio_utils import mel_filter_bank

from deployments.executors.batch import whole_batch
from deployments.executors.checkpoint import Checkpoint, TensorReader
from deployments.executors.compiled import CompiledExecutor
from deployments.executors.described import verified_packer
from deployments.executors.weight_memory import Held
from deployments.models import description as d
from deployments.models.config import ConfigReader
from deployments.protocol.specs import Quantization
from deployments.protocol.speech import ENCODER_POSITIONS, SAMPLE_RATE, WINDOW_S

_FFT, _HOP = 400, 160  # in samples


class Encoder:
    def __init__(self, modules: Any) -> None:
        """`modules` is transformers' WhisperEncoder. It may yet move to another device."""
        self._modules = modules
        self._executor: CompiledExecutor | None = None
        bins = modules.config.num_mel_bins
        filters = mel_filter_bank(_FFT // 2 + 1, bins, 0, 8000, SAMPLE_RATE, "slaney", "slaney")
        self._filters = torch.from_numpy(filters.T).float()

    @property
    def _like(self) -> Tensor:
        return self._modules.conv1.weight

    def compile(self, source: str, quantization: Quantization | None) -> None:
        """Moves the layers to the C executor. Raises Inexact, with the modules as they were."""
        reader = TensorReader(self._modules.state_dict(), source)
        description = describe(self._modules.config.to_dict())
        checkpoint = Checkpoint(description, reader, self._like.dtype, quantization)
        packer, fault = verified_packer(checkpoint)
        if not packer:
            raise d.Inexact(f"the C executor failed: {fault}")
        self._executor = CompiledExecutor(checkpoint, packer)
        self._modules.layers = nn.ModuleList()

    def held(self) -> Iterable[Held]:
        """Besides the modules' weights."""
        return self._executor.held() if self._executor else ()

    def __call__(self, samples: np.ndarray) -> Tensor:
        """From floats to [positions, width]."""
        modules, features = self._modules, self.log_mel(samples).to(self._like.dtype)[None]
        if not self._executor:
            return modules(features).last_hidden_state[0]
        x = F.gelu(modules.conv2(F.gelu(modules.conv1(features))))[0].T
        batch = whole_batch(np.arange(ENCODER_POSITIONS), np.array([ENCODER_POSITIONS]))
        return self._executor.hidden(replace(batch, embedded=[(0, x)])).to(self._like.dtype)

    def log_mel(self, samples: np.ndarray) -> Tensor:
        """[bins, 3000], with silence after the samples."""
        wave = torch.from_numpy(samples).to(self._like.device)
        wave = F.pad(wave, (0, WINDOW_S * SAMPLE_RATE - len(wave)))
        taper = torch.hann_window(_FFT, device=wave.device)
        spectra = torch.stft(wave, _FFT, _HOP, window=taper, return_complex=True)[:, :-1]
        powers = self._filters.to(wave.device) @ (spectra.real**2 + spectra.imag**2)
        levels = powers.clamp_(min=1e-10).log10_()
        return (levels.clamp_(min=levels.max() - 8) + 4) / 4


def describe(config: dict[str, Any]) -> d.Description:
    """The layers after the convolutions, whose output takes the place of tokens."""
    c = ConfigReader("whisper", config)
    positions = c.matrix("embed_positions", ENCODER_POSITIONS, c.size("d_model"))
    embedding = d.Embedding(positions, positions=positions)
    return d.Description(embedding, tuple(_blocks(c)), _norm(c, "layer_norm"), causal=False)


def _blocks(c: ConfigReader) -> Iterator[d.Block]:
    width, heads, inner = map(c.size, ("d_model", "encoder_attention_heads", "encoder_ffn_dim"))
    size = width // heads
    for i in c.indexes("encoder_layers"):
        q, k, v, o = (
            c.matrix(f"layers.{i}.self_attn.{name}_proj", width, width, bias=name != "k")
            for name in ("q", "k", "v", "out")
        )
        mixer = d.Attention(q, k, v, o, heads, heads, size, size**-0.5, cache=i)
        yield d.Block(mixer, _norm(c, f"layers.{i}.self_attn_layer_norm"))
        up = c.matrix(f"layers.{i}.fc1", inner, width, bias=True)
        down = c.matrix(f"layers.{i}.fc2", width, inner, bias=True)
        feed_forward = d.Mlp(up, None, down, c.activation("activation_function"))
        yield d.Block(feed_forward, _norm(c, f"layers.{i}.final_layer_norm"))


def _norm(c: ConfigReader, name: str) -> d.Norm:
    width = c.size("d_model")
    weight, bias = (c.vector(f"{name}.{each}", width) for each in ("weight", "bias"))
    return d.Norm(width, 1e-5, weight, bias, centred=True)
