"""Checkpoints load as the plan sized them."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)

from deployments.backends.hf.multi_gpu import even_placement
from deployments.backends.hf.weights import load_pretrained
from deployments.engine.interfaces import Chunk
from deployments.errors import LoadError
from deployments.sizing.memory_estimate import estimate
from deployments.sizing.model_shape import read_shape
from deployments.sizing.shares import standalone_share
from tests.deployments.backends.hf.architectures import tiny
from tests.support.edited_models import edit_json, edit_tensors
from tests.support.families import on_modules, served
from tests.support.models import TINY, cpu_share, plain_logits, tiny_model
from tests.support.planning import spec
from tests.support.runner_suite import random_tokens

WEIGHTS = "model.safetensors"


def as_fp8(model, tensors):
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[name] = (tensors[name] * 4).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full([n // 32 for n in tensors[name].shape], 0.25)
        model.get_parameter(name).data = tensors[name].float() / 4
    return {"quant_method": "fp8", "weight_block_size": [32, 32]}


def as_fp8_by_tensor(model, tensors):
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        scale = tensors[name].abs().max() / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = scale
        tensors[name.replace("weight", "input_scale")] = torch.tensor(0.1)
        model.get_parameter(name).data = tensors[name].float() * scale
    return {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}


def as_mxfp4(model, tensors):
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(5, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        tensors[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        tensors[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 5, dtype=torch.uint8)
        model.get_parameter(name).data = (codes.flatten(2) / 2 * 2**-5).mT  # codes 0-4 are halves
    return {"quant_method": "mxfp4"}


def save_compressed(tmp_path, name, compress):
    expected = tiny(name)
    expected.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = compress(expected, tensors)
    save_file({key: x.clone() for key, x in tensors.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    return expected


@pytest.mark.parametrize(
    ("name", "compress"), [("llama", as_fp8), ("llama", as_fp8_by_tensor), ("sinks", as_mxfp4)]
)
def test_fp8_and_mxfp4_are_expanded_on_modules_and_planned_so(tmp_path, name, compress):
    expected, chat = save_compressed(tmp_path, name, compress), spec(tmp_path, kernels="plain")
    share = standalone_share(chat, "cpu")
    model = load_pretrained(AutoModelForCausalLM, tmp_path, chat, share)
    planned_bytes = estimate(chat, read_shape(chat), share).weights_bytes
    assert planned_bytes == pytest.approx(model.get_memory_footprint(), rel=0.05)
    text, on_kernels = random_tokens(0, 9), served(tmp_path)
    assert on_kernels.execution.layers == "c", on_kernels.execution.reasons
    # There MXFP4 stays as it is, and its products round their input.
    for loaded, most in (
        (on_modules(model, share), 2e-4),
        (on_kernels, 0.05 if name == "sinks" else 2e-4),
    ):
        logits = loaded.runner.forward([Chunk(0, 0, text, 9)])
        assert loaded.batching_obstacle is None
        torch.testing.assert_close(logits, plain_logits(expected, text), atol=most, rtol=0)


def load(folder, auto_class=AutoModelForCausalLM, source=None):
    return load_pretrained(auto_class, folder, spec(source or folder), cpu_share())


def test_fp8_experts_with_a_scale_for_each_tensor(tmp_path):
    tiny("experts").save_pretrained(tmp_path / "floats")
    shutil.copytree(tmp_path / "floats", tmp_path / "fp8")
    codes, values = {}, {}
    for name, weight in load_file(tmp_path / "floats" / WEIGHTS).items():
        if ".experts." in name:
            codes[f"{name}_scale"] = scale = weight.abs().max()[None] / 448
            codes[name] = (weight / scale).to(torch.float8_e4m3fn)
            values[name] = codes[name].float() * scale
    edit_tensors(tmp_path / "floats" / WEIGHTS, values)
    edit_tensors(tmp_path / "fp8" / WEIGHTS, codes)
    edit_json(tmp_path / "fp8/config.json", quantization_config={"quant_method": "fp8"})
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
    assert values
    torch.testing.assert_close(load(tmp_path / "fp8").state_dict(), expected.state_dict())


SCALE = "model.layers.1.mlp.up_proj.weight_scale_inv"


@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        ({SCALE: None}, {}, r"model\.safetensors in .* FP8 with 0 scales"),
        ({SCALE.removesuffix("_inv"): torch.ones(1)}, {}, "with 2 scales"),
        ({}, {"weight_block_size": [16, 16]}, "weight_block_size in config.json calls for"),
        ({}, {"weight_block_size": [40, 40]}, "would misplace its scales"),
        ({}, {"rotation": "hadamard"}, "config.json in .* sets quantization_config.rotation"),
        ({}, {"quant_method": "modelopt"}, "quant_method to modelopt.*backend: vllm"),
    ],
)
def test_a_quantisation_that_would_be_misread_is_refused(tmp_path, tensors, settings, cause):
    save_compressed(tmp_path, "llama", lambda *each: as_fp8(*each) | settings)
    edit_tensors(tmp_path / WEIGHTS, tensors)
    with pytest.raises(LoadError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("model.layers.2.eh_proj.weight", {"num_nextn_predict_layers": 1}),
        ("model.layers.0.self_attn.rotary_emb.cos_cached", {}),
        ("model.vision_tower.patch.weight", {}),
    ],
)
def test_a_tensor_that_generating_never_reads_is_left_out(tmp_path, name, settings):
    expected = tiny_model("llama", **settings)
    expected.save_pretrained(tmp_path)
    zero_bias = {"model.layers.0.mlp.up_proj.bias": torch.zeros(128)}  # as AutoGPTQ saves
    edit_tensors(tmp_path / WEIGHTS, {name: torch.ones(4)} | zero_bias)
    torch.testing.assert_close(load(tmp_path).state_dict(), expected.state_dict())


@pytest.mark.parametrize("auto_class", [AutoModel, AutoModelForSequenceClassification])
def test_an_encoder_may_have_other_tasks_heads_but_no_unknown_layer(tmp_path, auto_class):
    config = AutoConfig.for_model("roberta", **TINY)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    heads = {"lm_head.bias": torch.ones(128), "roberta.pooler.dense.bias": torch.ones(64)}
    edit_tensors(tmp_path / WEIGHTS, heads)
    load(tmp_path, auto_class)
    edit_tensors(tmp_path / WEIGHTS, {"linear.weight": torch.ones(8, 64)})  # ColBERT's
    with pytest.raises(LoadError, match=r"model\.safetensors in .* has linear\.weight.*Use the"):
        load(tmp_path, auto_class)


def test_the_weight_file_that_the_source_names_is_the_one_read(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    named = Path(shutil.copy(tmp_path / WEIGHTS, tmp_path / "tuned.safetensors"))
    edit_tensors(named, {"model.norm.weight": torch.full([64], 3.0)})
    assert load(tmp_path, source=named).model.norm.weight[0] == 3
    assert load(tmp_path).model.norm.weight[0] == 1


@pytest.mark.parametrize("gpus", [2, 4])
def test_layers_are_spread_whole_and_evenly_over_gpus(gpus):
    placement = even_placement(tiny_model("llama", num_hidden_layers=32), gpus)
    devices = [placement[f"model.layers.{index}"] for index in range(32)]
    assert devices == sorted(devices)
    assert set(placement.values()) == set(range(gpus))
    assert all(abs(count - 32 / gpus) <= 3 for count in Counter(devices).values())


@pytest.mark.slow
def test_loading_a_model_imports_no_slow_package_that_it_does_not_need(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    code = f"""
import sys
from deployments.sizing.shares import standalone_share
from deployments.sizing.backend_descriptor import descriptor_of
from deployments.protocol.specs import ChatSpec
spec = ChatSpec(source={str(tmp_path)!r})
share = standalone_share(spec, "cpu")
assert not {{"torch", "transformers"}} & set(sys.modules)
loader = descriptor_of(share.backend).import_loader("generate")
loader.load_runner(spec, share)
print(sorted({{"sklearn", "scipy", "peft"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_no_layer_is_replaced_by_a_kernel_from_the_hub(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    model = load_pretrained(AutoModelForCausalLM, tmp_path, spec(tmp_path), cpu_share())
    assert not model.use_kernels
