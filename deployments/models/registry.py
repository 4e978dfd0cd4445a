"""Finds the family of a config, among the files in `families/`, and has it describe the model."""

import importlib
import pkgutil
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from deployments.models import families
from deployments.models.config import ConfigReader
from deployments.models.description import Description, Inexact, require
from deployments.models.family import Family

_RENAMES = {
    r"^((model|language_model|text_model|transformer|\w*bert|roberta|mpnet)\.)+": "",
    r"\.block_sparse_moe\.": ".mlp.",
    r"(experts\.(gate_up|down)_proj)$": r"\1.weight",
    r"(experts\.(gate_up|down)_proj)_(bias|blocks|scales)$": r"\1.\3",
    r"^vision_tower\.vision_model\.": "vision_tower.",
    r"_projection_weight$": "_projection.weight",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
}


def own_name(stored: str) -> str:
    """A tensor's name in a description. In files it depends on the class that saved them."""
    for pattern, replacement in _RENAMES.items():
        stored = re.sub(pattern, replacement, stored)
    return stored


@cache
def all_families() -> list[Family]:
    names = (each.name for each in pkgutil.iter_modules(families.__path__))
    modules = [importlib.import_module(f"{families.__name__}.{name}") for name in names]
    return [each for m in modules for each in vars(m).values() if isinstance(each, Family)]


def describe(
    config: Mapping[str, Any], tensors: Collection[str] = (), origin: str = "transformers"
) -> Description:
    """From a config.json, and the tensors' own names if they are known. Raises Inexact."""
    wrapper = None
    if config.get("model_type") == "qwen2_5_vl" and not config.get("text_config"):  # as published
        config = {**config, "text_config": {**config, "model_type": "qwen2_5_vl_text"}}
    if isinstance(text := config.get("text_config"), dict):
        wrapper = config.get("model_type")
        outer = {key: config[key] for key in ("id2label", "num_labels") if key in config}
        # The two may disagree, and a head in the files decides.
        config = {**text, **outer, "tie_word_embeddings": _is_tied(config, text)}
    model_type = config.get("model_type")
    family = next((each for each in all_families() if model_type in each.model_types), None)
    if family is None or (
        wrapper and family.wrappers is not None and wrapper not in family.wrappers
    ):
        raise Inexact(f"Fleetserve has no description of {wrapper or model_type}")
    reader = ConfigReader(str(model_type), config, tensors, wrapper or origin)
    with reading_values():
        description = family.describe(reader)
    reader.check_all_read()
    require(not description.short_tokens or not description.is_recurrent, "it has LongRoPE")
    return description


@contextmanager
def reading_values() -> Iterator[None]:
    """A value of the wrong type is for the other runtime to name, as it checks every key."""
    try:
        yield
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise Inexact(f"its config is not as expected ({error!r:.80})") from error


def _is_tied(outer: Mapping[str, Any], text: Mapping[str, Any]) -> bool:
    key = "tie_word_embeddings"
    return bool(outer.get(key, True) or text.get(key))
