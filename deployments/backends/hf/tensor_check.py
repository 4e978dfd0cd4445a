"""Holds a checkpoint to the model that its config describes: no tensor dropped, none made up."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForTextEncoding

from deployments.backends.hf.text_only import text_only_class
from deployments.errors import LoadError
from deployments.files.stored_tensors import StoredTensors

_EMBEDDERS = (AutoModel, AutoModelForTextEncoding)
_REMEDY = "Use the config.json that these weights were saved with, or fetch the files again"


def check_report(
    report: Mapping[str, Any], auto_class: Any, config: Any, stored: StoredTensors
) -> None:
    """`report` is the loading info of `from_pretrained`, which itself only logs these faults."""
    # An embedder never calls BERT's pooler, and many are saved without one.
    unread = ("pooler.",) if auto_class in _EMBEDDERS else ()
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unread)):
        files = ", ".join(sorted({*stored.files.values()})[:3])
        raise LoadError(
            f"{stored.source} lacks {len(missing)} weights, such as {missing[0]}: config.json "
            f"calls for them, and they are not in {files or 'its files'}. {_REMEDY}"
        )
    if report["mismatched_keys"]:
        name, found, wanted = min(report["mismatched_keys"])
        raise LoadError(
            f"{stored.file_of(name)} has {name} in the shape {tuple(found)}, and config.json "
            f"calls for {tuple(wanted)}. {_REMEDY}"
        )
    generates = auto_class is AutoModelForCausalLM
    stored.check_unused(report["unexpected_keys"], config.to_dict(), generates)


def check_headers(auto_class: Any, config: Any, stored: StoredTensors) -> None:
    """The same for a float checkpoint that another runtime loads. No weights are read."""
    if not stored.infos:  # a pickle from before torch 1.6 has no header
        return
    with torch.device("meta"):
        tensors = {name: torch.empty(info.shape) for name, info in stored.infos.items()}
        model_class = auto_class is AutoModelForCausalLM and text_only_class(config)
        if not model_class:
            empty = auto_class.from_config(config)
            model_class, config = type(empty), empty.config
    _, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=torch.float32,
        device_map="meta",
        use_kernels=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    check_report(report, auto_class, config, stored)
