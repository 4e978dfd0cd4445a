"""Tiny checkpoints that the formats' own tools made, with the logits that those tools gave."""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.support.quantized.make import save_tokenizer

FOLDER = Path(__file__).parent / "quantized"
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/config.json"))


def config_of(name):
    return json.loads((FOLDER / name / "config.json").read_text())


def tensors_of(name):
    return load_file(FOLDER / name / "model.safetensors")


def expected(name):
    """Some tokens, and the tool's logits after each."""
    stored = load_file(FOLDER / name / "expected.safetensors")
    return stored["tokens"].tolist(), stored["logits"]


def save_checkpoint(name, folder, tensors=None, **settings):
    """A copy with a tokenizer, and perhaps other tensors or settings of its quantisation."""
    shutil.copytree(
        FOLDER / name, folder, dirs_exist_ok=True, ignore=lambda *_: ["expected.safetensors"]
    )
    save_tokenizer(folder)
    config = config_of(name)
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    if tensors is not None:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def move_settings_aside(folder):
    """As AutoGPTQ and AutoAWQ saved them before transformers knew their formats."""
    config = json.loads((folder / "config.json").read_text())
    stated = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "quantize_config.json").unlink(missing_ok=True)
    if stated["quant_method"] == "gptq":
        side = {key: stated[key] for key in ("bits", "group_size", "desc_act", "sym")}
        (folder / "quantize_config.json").write_text(json.dumps(side))
    else:
        side = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
        (folder / "quant_config.json").write_text(json.dumps(side))
    return folder


def relative_error(logits, reference):
    return float((logits.float() - reference).norm() / reference.norm())
