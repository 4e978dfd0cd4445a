"""Checkpoints load as the plan sized them."""

import json
import subprocess
import sys
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from deployments.backends.hf.generate import choose_runner
from deployments.backends.hf.multi_gpu import even_placement
from deployments.backends.hf.weights import load_pretrained
from deployments.engine.interfaces import Chunk
from deployments.shares import standalone_share
from deployments.sizing.memory_estimate import estimate
from deployments.sizing.model_shape import read_shape
from tests.deployments.backends.hf.architectures import tiny
from tests.support.models import plain_logits, tiny_model
from tests.support.planning import spec
from tests.support.runner_suite import random_tokens


def as_fp8(model, tensors):
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[name] = (tensors[name] * 4).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full([n // 32 for n in tensors[name].shape], 0.25)
        model.get_parameter(name).data = tensors[name].float() / 4
    return {"quant_method": "fp8", "weight_block_size": [32, 32]}


def as_mxfp4(model, tensors):
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(5, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        tensors[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        tensors[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 5, dtype=torch.uint8)
        model.get_parameter(name).data = (codes.flatten(2) / 2 * 2**-5).mT  # codes 0-4 are halves
    return {"quant_method": "mxfp4"}


@pytest.mark.parametrize(("name", "compress"), [("llama", as_fp8), ("sinks", as_mxfp4)])
def test_fp8_and_mxfp4_are_expanded_and_planned_so(tmp_path, name, compress):
    expected = tiny(name)
    expected.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = compress(expected, tensors)
    save_file({key: x.clone() for key, x in tensors.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))

    chat = spec(tmp_path)
    share = standalone_share(chat, "cpu")
    model = load_pretrained(AutoModelForCausalLM, tmp_path, chat, share)
    planned_bytes = estimate(chat, read_shape(chat), share).weights_bytes
    assert planned_bytes == pytest.approx(model.get_memory_footprint(), rel=0.05)
    runner, _, obstacle = choose_runner(model, share, name)
    text = random_tokens(0, 9)
    logits = runner.forward([Chunk(0, 0, text, 9)])
    assert obstacle is None
    torch.testing.assert_close(logits, plain_logits(expected, text), atol=2e-4, rtol=0)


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
from deployments.shares import standalone_share
from deployments.sizing.backend_descriptor import descriptor_of
from deployments.specs import ChatSpec
spec = ChatSpec(source={str(tmp_path)!r})
share = standalone_share(spec, "cpu")
assert not {{"torch", "transformers"}} & set(sys.modules)
loader = descriptor_of(share.backend).import_loader("generate")
folder = loader.Source.of(spec).fetch()
model = loader.load_pretrained(loader.AutoModelForCausalLM, folder, spec, share)
loader.build_runner(model, share)
print(sorted({{"sklearn", "scipy", "peft"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
