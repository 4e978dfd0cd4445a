"""Reads a folder's sentence-transformers files: pooling, Dense layers, normalisation, prompts.

What they describe and Fleetserve cannot compute is refused, since the vectors would be wrong.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deployments.errors import LoadError

# Older files have a flag for each mode. Several modes are concatenated, in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_AFTER_POOLING = ("Dense", "Normalize")
# Settings of the Transformer module that change its input or output, and their usual values.
_USUAL_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "query_expansion": None,
    "processing_kwargs": None,
}


@dataclass(frozen=True)
class Module:
    kind: str  # its class in sentence-transformers
    folder: Path
    config: Mapping[str, Any]


@dataclass(frozen=True)
class Pipeline:
    pooling: tuple[str, ...]
    include_prompt: bool = True  # whether a prompt's tokens are pooled too
    layers: tuple[Module, ...] = ()  # after the pooling, without a last Normalize
    normalize: bool = False
    lower_case: bool = False
    max_seq_length: int | None = None  # newer files leave it to the tokenizer
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


def read_pipeline(folder: Path, is_decoder: bool) -> Pipeline:
    """Without `modules.json`, an encoder's tokens are averaged and a decoder's last is taken."""
    if not (folder / "modules.json").is_file():
        return Pipeline(("lasttoken" if is_decoder else "mean",))
    try:
        return _read_modules(folder)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        message = f"cannot read the sentence-transformers files in {folder}: {error!r}"
        raise LoadError(message) from error


def _read_modules(folder: Path) -> Pipeline:
    modules = [_module(folder, entry) for entry in _read(folder / "modules.json")]
    modules = [module for module in modules if module.kind != "Dropout"]
    kinds = [module.kind for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= set(_AFTER_POOLING):
        raise LoadError(
            f"modules.json lists {', '.join(kinds)}. Fleetserve runs a Transformer, a Pooling, "
            f"and then any of {' and '.join(_AFTER_POOLING)}"
        )
    transformer, pooling, *layers = modules
    _check_transformer(transformer, folder)
    for layer in layers:
        names = {layer.config.get(key) for key in ("module_input_name", "module_output_name")}
        if not names <= {None, "sentence_embedding"}:
            raise LoadError(f"{layer.folder.name} does not act on the pooled vector")
    normalize = kinds[-1] == "Normalize"
    model = _read(folder / "config_sentence_transformers.json", optional=True)
    prompts = {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    if (default := model.get("default_prompt_name")) not in (None, *prompts):
        raise LoadError(f"the default prompt, '{default}', is not among the model's prompts")
    return Pipeline(
        pooling=_pooling_modes(pooling.config),
        include_prompt=pooling.config.get("include_prompt", True),
        layers=tuple(layers[:-1] if normalize else layers),
        normalize=normalize,
        lower_case=bool(transformer.config.get("do_lower_case")),
        max_seq_length=transformer.config.get("max_seq_length"),
        prompts=prompts,
        default_prompt_name=default,
        truncate_dim=model.get("truncate_dim"),
    )


def _module(folder: Path, entry: Mapping[str, Any]) -> Module:
    kind: str = entry["type"]
    if kind.startswith("sentence_transformers."):  # any other class is the model's own code
        kind = kind.rpartition(".")[2]
    name = "sentence_bert_config.json" if kind == "Transformer" else "config.json"
    folder /= entry["path"]
    return Module(kind, folder, _read(folder / name, optional=kind not in ("Pooling", "Dense")))


def _check_transformer(module: Module, folder: Path) -> None:
    if module.folder != folder:
        raise LoadError(f"the transformer is in {module.folder.name}, not beside modules.json")
    if "message" in module.config.get("modality_config", {}):
        raise LoadError("its texts go through a chat template, which embedding does not support")
    for key, usual in _USUAL_TRANSFORMER.items():
        if (module.config.get(key) or usual) != usual:
            raise LoadError(f"`{key}` in sentence_bert_config.json is not supported")


def _pooling_modes(config: Mapping[str, Any]) -> tuple[str, ...]:
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if unknown := [mode for mode in modes if mode not in _POOLING_FLAGS.values()]:
        raise LoadError(f"the pooling mode '{unknown[0]}' is not supported")
    return modes


def _read(path: Path, optional: bool = False) -> Any:
    return {} if optional and not path.exists() else json.loads(path.read_bytes())
