"""Loads a multimodal checkpoint without its vision and audio towers."""

from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM

from deployments.files.model_config import TOWER

# Around these decoders a multimodal model adds nothing to text, and the fused layers know them.
_PLAIN_DECODERS = ("llama", "mistral", "qwen2", "qwen3")


def text_only_class(config: Any) -> Any:
    """The model's class, changed to drop its towers before their weights are read.

    None for a model that has no towers, or that runs on remote code.
    """
    has_towers = any(getattr(config, key, None) for key in ("vision_config", "audio_config"))
    if not has_towers or type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return None
    model_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        model_class.__init__(self, *args, **kwargs)
        for owner in (self, self.base_model):
            for name, _ in list(owner.named_children()):
                if TOWER.fullmatch(name):
                    setattr(owner, name, None)
        ignored = self._keys_to_ignore_on_load_unexpected or ()
        self._keys_to_ignore_on_load_unexpected = {*ignored, TOWER.pattern}

    # transformers finds a checkpoint's key names and attention support by class and module name.
    members = {"__init__": __init__, "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), members)


def as_causal_lm(model: Any) -> nn.Module:
    """The same weights as a plain language model, where that computes the same."""
    config, decoder = model.config.get_text_config(), model.get_decoder()
    if config.model_type not in _PLAIN_DECODERS:
        return model
    with torch.device("meta"):
        plain = AutoModelForCausalLM.from_config(config)
    if type(plain.model) is not type(decoder):
        return model
    plain.model, plain.lm_head = decoder, model.get_output_embeddings()
    return plain
