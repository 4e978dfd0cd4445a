"""Reads Hugging Face GPT-2, nanoGPT and OpenLLM checkpoints into one form.

Sizes and biases come from the tensors. Settings add only what tensors cannot say, and a size that
they state must agree. Every error names the file at fault, and no pickle's code is ever run.
"""

import json
import pickle
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from deployments.errors import LoadError
from deployments.files.stored_tensors import is_harmless
from deployments.models.description import Description, Inexact, stored_shapes
from deployments.models.registry import describe

Layout = Literal["gpt2", "nanogpt", "openllm"]
Settings = dict[str, Any]

_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.|transformer\.)+")  # torch.compile, DDP, the trunk
# transformers' general names for GPT-2's settings. In a config that has both, these count.
_GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_PROJECTIONS = (".c_attn.weight", ".c_proj.weight", ".c_fc.weight")
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


@dataclass(frozen=True)
class GptFiles:
    path: Path
    layout: Layout
    config: Settings  # as a config.json of GPT-2 has it
    tensors: dict[str, Tensor]  # likewise; without `lm_head.weight` if the head is tied


def read_checkpoint(paths: list[Path]) -> GptFiles:
    """`paths` is one weight file, or the shards of one model."""
    path = paths[0]
    saved = {key: value for shard in paths for key, value in _read_file(shard).items()}
    tensors = _unwrap(saved, path)
    has_embedding = "wte.weight" in tensors
    if not has_embedding and "lm_head.weight" in tensors:
        tensors["wte.weight"] = tensors["lm_head.weight"]  # safetensors keeps one of a tied pair
    sizes = _measure(tensors, path)
    is_transposed = tensors["h.0.attn.c_attn.weight"].shape[0] == sizes["n_embd"]
    layout: Layout = "gpt2" if is_transposed else "nanogpt" if "model_args" in saved else "openllm"

    stated = _stated_settings(saved, path, layout)
    for file, settings in stated.items():
        for key, size in sizes.items():
            if settings.get(key) not in (None, size):
                raise LoadError(
                    f"{file} says that {key} is {settings[key]}, but in {path.name} it is {size}"
                )
    n_head = _count_heads(stated, sizes["n_embd"], path)

    config = {
        "model_type": "gpt2",
        "n_head": n_head,
        "n_positions": sizes.pop("block_size"),
        **sizes,
    }
    if layout == "gpt2":
        config |= _gpt2_options(stated, has_embedding and "lm_head.weight" in tensors, path)
    else:
        config["activation_function"] = "gelu"
        tensors |= {name: t.t() for name, t in tensors.items() if name.endswith(_PROJECTIONS)}
    if "lm_head.weight" in tensors and tensors["lm_head.weight"].equal(tensors["wte.weight"]):
        del tensors["lm_head.weight"]
    return GptFiles(path, layout, config, tensors)


def describe_gpt(files: GptFiles) -> Description:
    """Raises LoadError unless the tensors are just the description's."""
    tensors, kinds = files.tensors, {_kind(name) for name in files.tensors}
    # A checkpoint may have no bias of some kind, but then it has none in any layer.
    layers = range(files.config["n_layer"])
    biases = {f"h.{i}.{kind}" for i in layers for kind in kinds if kind.endswith(".bias")}
    try:
        description = describe(files.config, {*tensors, *biases}, "native").with_head("lm")
    except Inexact as reason:
        raise LoadError(f"{files.path} cannot be run: {reason}") from None
    shapes = stored_shapes(description)
    for name in sorted(shapes.keys() | tensors.keys()):
        if name not in tensors:
            raise LoadError(f"{files.path} has no {name}")
        if name not in shapes:
            raise LoadError(f"{files.path} has {name}, which is no part of a GPT-2 layout")
        if (found := tuple(tensors[name].shape)) != (wanted := shapes[name]):
            step = -1 if files.layout != "gpt2" and name.endswith(_PROJECTIONS) else 1
            raise LoadError(
                f"{name} in {files.path} has the shape {found[::step]}, not {wanted[::step]}"
            )
    return description


def _kind(name: str) -> str:
    return re.sub(r"^h\.\d+\.", "", name)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        # Mapped, so that an optimiser's state, twice the size of the model, is never read.
        saved = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise LoadError(
            f"{path} holds {found[1] if found else 'something'} besides tensors and plain data, "
            "and loading that could run code. Save the state dict alone"
        ) from error
    except (SafetensorError, RuntimeError, OSError, EOFError, LookupError, ValueError) as error:
        raise LoadError(f"{path} is damaged: {error}") from error
    if not isinstance(saved, dict):
        raise LoadError(f"{path} holds no state dict")
    return saved


def _unwrap(saved: dict[str, Any], path: Path) -> dict[str, Tensor]:
    wrapped = (saved.get(key) for key in ("model_state_dict", "model"))
    state = next((state for state in wrapped if isinstance(state, dict)), saved)
    tensors: dict[str, Tensor] = {}
    for saved_name, tensor in state.items():
        name = _WRAPPERS.sub("", saved_name)
        if not isinstance(tensor, Tensor) or is_harmless(name, {}):
            continue
        if not tensor.is_floating_point():
            raise LoadError(f"{path} has {name} as {tensor.dtype}. Use the original float weights")
        if tensors.setdefault(name, tensor) is not tensor and not tensors[name].equal(tensor):
            raise LoadError(f"{path} has two different tensors for {name}. Remove {saved_name}")
    return tensors


def _measure(tensors: dict[str, Tensor], path: Path) -> dict[str, int]:
    for name in ("wte.weight", "wpe.weight", "h.0.attn.c_attn.weight", "h.0.mlp.c_fc.weight"):
        if name not in tensors or tensors[name].ndim != 2:
            raise LoadError(f"{path} has no matrix {name}, so it is not in the GPT-2 layout")
    vocab_size, n_embd = tensors["wte.weight"].shape
    return {
        "vocab_size": vocab_size,
        "block_size": len(tensors["wpe.weight"]),
        "n_layer": len({name.split(".")[1] for name in tensors if name.startswith("h.")}),
        "n_embd": n_embd,
        "n_inner": tensors["h.0.mlp.c_fc.weight"].numel() // n_embd,
    }


def _stated_settings(saved: dict[str, Any], path: Path, layout: Layout) -> dict[Path, Settings]:
    """The model's settings, by the file that states them."""
    if layout == "nanogpt":
        stated = {path: saved["model_args"]}  # its `config` is the training script's
    else:
        stated = {path: saved.get("config") or {}}
        if (file := path.with_name("config.json")).is_file():
            try:
                stated[file] = json.loads(file.read_bytes())  # Python reads `Infinity`
            except ValueError as error:
                raise LoadError(f"{file} is not JSON: {error}") from error
    for file, settings in stated.items():
        if not isinstance(settings, dict) or not isinstance(settings.get("model_config", {}), dict):
            raise LoadError(f"the settings in {file} are not a mapping")
        stated[file] = settings | settings.get("model_config", {})
        if layout == "gpt2":
            stated[file] |= {own: settings[k] for k, own in _GPT2_ALIASES.items() if k in settings}
            stated[file]["block_size"] = stated[file].get("n_positions")
    return stated


def _count_heads(stated: dict[Path, Settings], n_embd: int, path: Path) -> int:
    counts = {file: settings["n_head"] for file, settings in stated.items() if "n_head" in settings}
    if not counts:
        raise LoadError(f"{path} needs a config.json beside it that gives n_head")
    n_head, *others = counts.values()
    if others and others != [n_head]:
        raise LoadError(f"{path} says that n_head is {n_head}, but config.json says {others[0]}")
    if not isinstance(n_head, int) or n_head < 1 or n_embd % n_head:
        raise LoadError(f"n_head in {next(iter(counts))} is {n_head!r}; it must divide {n_embd}")
    return n_head


def _gpt2_options(stated: dict[Path, Settings], has_both_ends: bool, path: Path) -> Settings:
    """The GELU and the norms' epsilon. Variants that the native model lacks are refused."""
    file, settings = list(stated.items())[-1]
    activation = settings.get("activation_function", "gelu_new")
    for key, unsupported in {
        "activation_function": activation not in _GELUS,
        "scale_attn_weights": not settings.get("scale_attn_weights", True),
        "scale_attn_by_inverse_layer_idx": settings.get("scale_attn_by_inverse_layer_idx"),
        "add_cross_attention": settings.get("add_cross_attention"),
        "is_causal": settings.get("is_causal") is False,
        "per_layer_config": settings.get("per_layer_config"),
        "quantization_config": settings.get("quantization_config"),
    }.items():
        if unsupported:
            raise LoadError(f"{file} sets {key} to {settings[key]}. Use `backend: transformers`")
    if not settings.get("tie_word_embeddings", True) and not has_both_ends:
        raise LoadError(
            f"{path} has no lm_head.weight or no wte.weight, and {file.name} says that they are "
            "not tied. Set tie_word_embeddings if they are"
        )
    epsilon = settings.get("layer_norm_epsilon", 1e-5)
    return {"activation_function": activation, "layer_norm_epsilon": epsilon}
