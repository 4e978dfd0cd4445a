"""Tiny checkpoints that the formats' own tools made, with the logits that those tools gave."""

import json
import re
import shutil
from pathlib import Path

import torch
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


def round_to_gptq(folder, target, group_size=32):
    """Saves any float checkpoint as GPTQ, with a random act-order for each layer.

    `folder` is left with the floats that the codes stand for.
    """

    def pack(codes):
        return (codes.unflatten(1, (-1, 8)).long() << 4 * torch.arange(8)).sum(dim=-1).int()

    generator = torch.Generator().manual_seed(0)
    floats, packed = load_file(folder / "model.safetensors"), {}
    for name, weight in floats.items():
        if not re.search(r"\.(\w+_proj|w[123]|in_proj_(qkv|z)|fc[12]|dense)\.weight$", name):
            packed[name] = weight
            continue
        order = torch.randperm(weight.shape[1], generator=generator)
        groups = weight[:, order].float().unflatten(1, (-1, group_size))
        scales = (groups.abs().amax(dim=-1, keepdim=True) / 7).half()
        steps, layer = (groups / scales).round(), name.removesuffix(".weight")
        floats[name] = (steps * scales).flatten(1)[:, order.argsort()].contiguous()
        packed[f"{layer}.qweight"] = pack(steps.flatten(1)[:, order.argsort()] + 8).T.contiguous()
        packed[f"{layer}.scales"] = scales[..., 0].T.contiguous()
        packed[f"{layer}.qzeros"] = pack(torch.full_like(scales[..., 0].T, 7))  # stored less one
        packed[f"{layer}.g_idx"] = (order.argsort() // group_size).int()
    save_file(floats, folder / "model.safetensors", {"format": "pt"})
    shutil.copytree(folder, target)
    save_file(packed, target / "model.safetensors", {"format": "pt"})
    stated = {"quant_method": "gptq", "bits": 4, "group_size": group_size, "desc_act": True}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": stated}
    (target / "config.json").write_text(json.dumps(config))
    return target


def relative_error(logits, reference):
    return float((logits.float() - reference).norm() / reference.norm())
