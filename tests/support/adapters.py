"""LoRAs as peft saves them, with peft's own model as the reference."""

import copy
import json
import shutil
import warnings

import torch
from peft import LoraConfig, get_peft_model


def save_lora(model, folder, seed=0, size=0.05, save_embedding_layers=False, **settings):
    """Returns the adapted model. `model` is left as it was."""
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(copy.deepcopy(model), LoraConfig(**settings)).eval()
        for name, weight in adapted.named_parameters():
            if "lora_" in name and "magnitude" not in name:
                weight.data.normal_(0, size)
        adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return adapted.requires_grad_(False)


def edit_config(folder, **keys):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def copy_over(source, target):
    """In place, as `cp` does."""
    shutil.copytree(source, target, dirs_exist_ok=True, copy_function=shutil.copyfile)


def cut_short(folder):
    file = folder / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
