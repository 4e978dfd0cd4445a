"""Loads a multimodal checkpoint without its vision and audio towers."""

from typing import Any

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from deployments.files.model_config import TOWER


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
