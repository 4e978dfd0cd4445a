"""Turns token states into one vector for each text: pooling, then the layers that follow it."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from deployments.errors import LoadError
from deployments.scoring.inputs import EncodedText
from deployments.scoring.pipeline import EmbedPipeline
from deployments.scoring.sentence_files import Module


class Head:
    """Computes in float32. It leaves out the last normalisation, which a request may turn off."""

    def __init__(self, pipeline: EmbedPipeline, hidden_size: int) -> None:
        self._modes = pipeline.pooling
        self.dimensions = hidden_size * len(self._modes)
        self._layers: list[Callable[[Tensor], Tensor]] = []
        for module in pipeline.layers:
            if module.kind == "Normalize":
                self._layers.append(functional.normalize)
                continue
            layer = _load_layer(module)
            if layer.in_features != self.dimensions:
                raise LoadError(
                    f"{module.config.file} takes {layer.in_features}, not {self.dimensions} "
                    "values. Check the order of the modules in modules.json"
                )
            self._layers.append(layer)
            self.dimensions = layer.out_features

    def only_row(self, texts: Sequence[EncodedText]) -> Literal["first", "last"] | None:
        """Which of each text's states it reads, if that is just one."""
        if self._modes == ("cls",) and not any(text.pooled_from for text in texts):
            return "first"
        return "last" if self._modes == ("lasttoken",) else None

    def __call__(self, states: Tensor, texts: Sequence[EncodedText]) -> np.ndarray:
        """`states` is [texts, width, hidden] with padding on the right, or [tokens, hidden]."""
        ends = np.array([len(text.ids) for text in texts])
        is_padded = states.dim() == 3
        starts = np.arange(len(texts)) * states.shape[1] if is_padded else ends.cumsum() - ends
        firsts = np.array([text.pooled_from for text in texts])
        states = states.flatten(end_dim=-2)
        pooled = [_pool(mode, states, starts, firsts, ends) for mode in self._modes]
        return self.project(torch.cat(pooled, dim=1))

    @torch.inference_mode()
    def project(self, pooled: Tensor) -> np.ndarray:
        """[texts, dimensions], from vectors that are pooled already."""
        vectors = pooled.float().cpu()
        for layer in self._layers:
            vectors = layer(vectors)
        return vectors.numpy().copy()  # the states may be a buffer that the next batch reuses


def _pool(
    mode: str, states: Tensor, starts: np.ndarray, firsts: np.ndarray, ends: np.ndarray
) -> Tensor:
    """A text's rows begin at `starts`. Its positions from `firsts` up to `ends` are pooled."""

    def tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(states.device)

    if mode in ("cls", "lasttoken"):
        return states[tensor(starts + (firsts if mode == "cls" else ends - 1))].float()
    counts = ends - firsts
    offsets = counts.cumsum() - counts
    positions = np.arange(counts.sum()) + np.repeat(firsts - offsets, counts)
    bags = tensor(positions + np.repeat(starts, counts)), states.float(), tensor(offsets)
    if mode in ("max", "mean"):
        return functional.embedding_bag(*bags, mode=mode)
    if mode == "weightedmean":  # by position, counted from 1
        weights = (positions + 1) / np.repeat(np.add.reduceat(positions + 1, offsets), counts)
    else:  # mean_sqrt_len_tokens
        weights = np.repeat(counts**-0.5, counts)
    return functional.embedding_bag(*bags, mode="sum", per_sample_weights=tensor(weights).float())


class _Dense(nn.Module):
    """Its attributes have the names of the saved weights."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        config = module.config.values
        inputs, outputs = config["in_features"], config["out_features"]
        self.in_features, self.out_features = inputs, outputs
        self.linear = nn.Linear(inputs, outputs, bias=config.get("bias", True))
        self.activation_function = _activation(module)
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            same = inputs == outputs
            self.residual = nn.Identity() if same else nn.Linear(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.activation_function(self.linear(x))
        return out if self.residual is None else out + self.residual(x)


class _LayerNorm(nn.Module):
    def __init__(self, module: Module) -> None:
        super().__init__()
        self.in_features = self.out_features = module.config.values["dimension"]
        self.norm = nn.LayerNorm(self.in_features)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.norm(x)
        return out


def _activation(module: Module) -> nn.Module:
    """The config names a class to import. Only torch's own layers are taken."""
    path = module.config.get("activation_function", str, "torch.nn.Tanh")
    name = path.rpartition(".")[2]
    names = {*nn.modules.activation.__all__, "Identity"} - {"GLU"}  # which halves the vector
    if not path.startswith("torch.nn.") or name not in names:
        raise module.config.refusal("activation_function", "Use one of torch.nn's")
    activation: nn.Module = getattr(nn, name)()
    return activation


def _load_layer(module: Module) -> _Dense | _LayerNorm:
    try:
        layer = _Dense(module) if module.kind == "Dense" else _LayerNorm(module)
        if (path := module.folder / "model.safetensors").exists():
            weights = load_file(path)
        else:
            weights = torch.load(module.folder / "pytorch_model.bin", "cpu", weights_only=True)
        layer.load_state_dict(weights)
    except (OSError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise LoadError(
            f"cannot load the {module.kind} layer that {module.config.file} describes: {error}. "
            "Save or download the model again"
        ) from error
    return layer.eval().requires_grad_(False)
