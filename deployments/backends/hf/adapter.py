"""Merges a PEFT adapter into its base model's weights, so that serving it costs nothing extra.

peft applies the adapter's config. What it would pass over is refused here, and a check holds the
merged weights to peft's own forward pass.
"""

import inspect
import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftConfig, PeftModel, load_peft_weights
from torch import Tensor, nn

from deployments.errors import LoadError
from deployments.executors.verify import SHORT_TOKENS, mismatch
from deployments.files.model_config import TOWER
from deployments.files.names import ADAPTER_CONFIG, TRAINING_KEYS
from deployments.files.sources import Source

# These change the base weights by the training data, which the adapter does not hold.
_DATA_INITS = ("corda", "astra", "lora_ga")
# peft saves a resized embedding, and a tied head's new rows, under a second name too.
_SAVED_TWICE = re.compile(r"\.modules_to_save\.|\.trainable_tokens_delta$")
_MERGE_IT = "Merge it with the code that trained it, and serve the merged model"


def merge_adapter(model: Any, adapter: Path) -> Any:
    """Raises LoadError for an adapter that cannot be applied whole."""
    source = Source(adapter.resolve())
    config = _read_config(source)
    weights = load_peft_weights(str(adapter), device="cpu")
    known_rows = _fit_embeddings(model, weights, config)
    with warnings.catch_warnings(action="ignore"):  # of tied weights, which are handled below
        wrapped = PeftModel(model, config)
        _load_weights(wrapped, source, weights)
        if not hasattr(wrapped, "merge_and_unload"):
            raise LoadError(
                f"{ADAPTER_CONFIG} in {source} sets peft_type to {config.peft_type.value}, which "
                "cannot be merged into its base model. Use a LoRA"
            )
        expected = _probe(model)
        _untie_adapted_head(model)
        merged = wrapped.merge_and_unload()
    _check_new_rows(merged, known_rows, source)
    if fault := mismatch(_probe(merged), expected, merged.dtype == torch.float32, "outputs"):
        raise LoadError(
            f"merging changes what {ADAPTER_CONFIG} in {source} describes: {fault}. {_MERGE_IT}"
        )
    return merged


def is_for_multimodal_class(adapter: Path) -> bool:
    """An adapter for a multimodal checkpoint may have been trained on its causal LM class."""
    names = load_peft_weights(str(adapter), device="cpu")
    return not any(name.startswith("base_model.model.model.layers.") for name in names)


def _read_config(source: Source) -> Any:
    """peft drops, with a warning, the keys of a later version or of another trainer."""
    stated, where = source.read_json(ADAPTER_CONFIG), f"{ADAPTER_CONFIG} in {source}"
    if (config_class := PEFT_TYPE_TO_CONFIG_MAPPING.get(stated.get("peft_type"))) is None:
        raise LoadError(
            f"{where} sets peft_type to {stated.get('peft_type')}, which the installed peft does "
            f"not know. {_MERGE_IT}"
        )
    known = {field.name for field in fields(config_class)} | TRAINING_KEYS
    for key, value in stated.items():
        if value and key not in known and not key.startswith("unsloth_"):
            raise LoadError(
                f"{where} sets {key}, which the installed peft would ignore. {_MERGE_IT}, or "
                "remove the key if it concerns training alone"
            )
    if (init := stated.get("init_lora_weights")) in _DATA_INITS:
        raise LoadError(
            f"{where} sets init_lora_weights to {init}, so it was trained on changed base weights. "
            "Save it as a plain LoRA, with peft's `path_initial_model_for_weight_conversion`"
        )
    with warnings.catch_warnings(action="ignore"):  # of the keys that were found harmless
        return PeftConfig.from_pretrained(str(source))


def _load_weights(wrapped: PeftModel, source: Source, weights: Mapping[str, Tensor]) -> None:
    misfit = f"the adapter in {source} does not fit its base model"
    remedy = f"Check base_model_name_or_path and the modules that {ADAPTER_CONFIG} names"
    try:
        report = wrapped.load_adapter(str(source), "default", strict_adapter_check="ignore")
    except KeyError as error:  # a module that is saved whole
        raise LoadError(f"{misfit}: its weights lack {error.args[0]}. {remedy}") from error
    if report.missing_keys:
        raise LoadError(f"{misfit}: its weights lack {report.missing_keys[0]}. {remedy}")
    read = [weight for name, weight in weights.items() if name not in report.unexpected_keys]
    for name in report.unexpected_keys:
        may_be_copy = name in weights and _SAVED_TWICE.search(name)
        if not (TOWER.search(name) or (may_be_copy and any(map(weights[name].equal, read)))):
            raise LoadError(f"{misfit}: its weights have {name}, which has no place. {remedy}")


def _fit_embeddings(model: Any, weights: Mapping[str, Tensor], config: Any) -> int:
    """Makes room for the tokens that the adapter adds. Returns the base model's number of rows.

    The new rows start as NaN, so that one for which the adapter has no values shows.
    """
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    names = [
        f"base_model.model.{name}." for name, module in model.named_modules() if module in ends
    ]
    rows = len(ends[0].weight)
    saved = [
        len(weight)
        for key, weight in weights.items()
        if key.startswith(tuple(names)) and key.endswith(".weight") and "lora_" not in key
    ]
    indices = getattr(config, "trainable_token_indices", None) or getattr(
        config, "token_indices", []
    )
    lists = indices.values() if isinstance(indices, dict) else [indices]
    wanted = max(saved or [rows, *(index + 1 for each in lists for index in each)])
    if wanted != rows:
        # Resizing ties the head again, even one that the checkpoint has made its own.
        if ends[1] is not None and ends[1].weight is not ends[0].weight:
            model.config.tie_word_embeddings = False
        model.resize_token_embeddings(wanted, mean_resizing=False)
        for weight in _token_tables(model):
            weight.data[rows:] = math.nan
    return rows


def _token_tables(model: Any) -> list[Tensor]:
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    return [weight for end in ends if end is not None for weight in end.parameters()]


def _check_new_rows(model: Any, known_rows: int, source: Source) -> None:
    if any(weight[known_rows:].isnan().any() for weight in _token_tables(model)):
        raise LoadError(
            f"the adapter in {source} adds tokens, but its weights lack some of their rows in the "
            "embedding or the head. Save it with `save_embedding_layers=True`, or name both layers "
            f"in modules_to_save or trainable_token_indices in {ADAPTER_CONFIG}"
        )


def _untie_adapted_head(model: Any) -> None:
    """Merging into a tied weight would change the embedding and the head alike."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if ends[1] is None or not any(hasattr(end, "base_layer") for end in ends):
        return
    embedding, head = (getattr(end, "base_layer", end) for end in ends)
    if head.weight is embedding.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False


@torch.no_grad()
def _probe(model: Any) -> Tensor:
    """Its outputs for tokens from all over the vocabulary, the last one included."""
    last = len(model.get_input_embeddings().weight) - 1
    ids = torch.linspace(last // 4, last, SHORT_TOKENS, device=model.device).long()[None]
    has_decoder = "decoder_input_ids" in inspect.signature(model.forward).parameters
    inputs = {"input_ids": ids}
    if model.main_input_name == "input_features":  # Whisper hears a window of mel frames
        shape = 1, model.config.num_mel_bins, 2 * model.config.max_source_positions
        inputs = {"input_features": torch.zeros(shape, dtype=model.dtype, device=model.device)}
    outputs = model(**inputs, **({"decoder_input_ids": ids} if has_decoder else {}))[0]
    return outputs.flatten(0, -2)
