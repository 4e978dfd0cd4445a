import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from deployments.errors import LoadError
from deployments.files.quantized_config import read_scheme
from deployments.files.quantized_tensors import GroupedCodes, read_weight
from tests.support.models import plain_logits
from tests.support.quantized_checkpoints import (
    NAMES,
    config_of,
    expected,
    relative_error,
    tensors_of,
)

UP, DOWN, OUT = (f"model.layers.0.{n}_proj" for n in ("mlp.up", "mlp.down", "self_attn.o"))


def shape_of(module, config):
    hidden, keys = config["hidden_size"], 32 * config["num_key_value_heads"]
    inner = config["moe_intermediate_size" if "experts" in module else "intermediate_size"]
    outputs = {"k_proj": keys, "v_proj": keys, "gate_proj": inner, "up_proj": inner}
    kind = module.rpartition(".")[2]
    return outputs.get(kind, hidden), inner if kind == "down_proj" else hidden


def read(name, module, tensors=None, **settings):
    config, tensors = config_of(name), tensors or tensors_of(name)
    scheme = read_scheme(config["quantization_config"] | settings)
    return read_weight(scheme, module, shape_of(module, config), lambda key: tensors.pop(key, None))


@pytest.mark.parametrize("name", NAMES)
def test_the_weights_give_the_logits_that_the_formats_own_tool_gave(tmp_path, name):
    tensors, config = tensors_of(name), config_of(name)
    for module in {key.rpartition(".")[0] for key in tensors if "_proj." in key}:
        weight = read(name, module, tensors)
        is_coded = isinstance(weight, GroupedCodes)
        tensors[f"{module}.weight"] = weight.dequantize() if is_coded else weight
    left = {key.rpartition(".")[2] for key in tensors}
    assert left <= {"weight", "bias", "input_scale"}
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / "model.safetensors")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    tokens, logits = expected(name)
    assert relative_error(plain_logits(model, tokens), logits) < 0.003  # they computed in float16


@pytest.mark.parametrize(
    ("name", "module", "bits", "groups", "is_reordered"),
    [
        ("gptq-int4", DOWN, 4, 4, False),
        ("gptq-act-order", UP, 4, 1, False),
        ("gptq-act-order", DOWN, 4, 5, True),  # 64, 64 and 32 inputs
        ("gptq-v2-mixed", OUT, 8, 1, False),
        ("gptq-v2-mixed", UP, 4, 2, False),
        ("awq-gemm", DOWN, 4, 4, False),
        ("ct-mixed", DOWN, 8, 2, False),
        ("ct-w8a8", DOWN, 8, 1, False),
        ("ct-2025-act-order", DOWN, 4, 4, True),
    ],
)
def test_codes_come_as_the_kernels_take_them(name, module, bits, groups, is_reordered):
    weight, shape = read(name, module), shape_of(module, config_of(name))
    assert (weight.bits, weight.order is not None) == (bits, is_reordered)
    parts = (weight.codes, weight.scales, weight.zeros)
    assert [part.dtype for part in parts] == [torch.uint8, torch.float32, torch.int16]
    assert [part.shape for part in parts] == [shape, (shape[0], groups), (shape[0], groups)]
    assert all(part.is_contiguous() for part in parts)
    assert (
        int(weight.codes.max()) < 2**bits
        and 0 <= weight.zeros.min() <= weight.zeros.max() < 2**bits
    )


def test_a_zero_point_of_0_survives_gptqs_first_format():
    zeros = read("gptq-act-order", OUT).zeros
    assert not zeros[::5].any() and zeros[1::5].all()


def test_gptq_from_before_g_idx_has_its_groups_in_order():
    tensors = tensors_of("gptq-int4")
    del tensors[f"{UP}.g_idx"]
    assert read("gptq-int4", UP, tensors).dequantize().equal(read("gptq-int4", UP).dequantize())


def test_fp8_blocks_may_end_short():
    weight = torch.randn(5, 7).to(torch.float8_e4m3fn)
    scales = torch.rand(3, 2)
    scheme = read_scheme({"quant_method": "fp8", "weight_block_size": [2, 4]})
    tensors = {"layer.weight": weight, "layer.weight_scale_inv": scales}
    wanted = weight.float() * torch.kron(scales, torch.ones(2, 4))[:5, :7]
    assert read_weight(scheme, "layer", (5, 7), tensors.get).equal(wanted)


@pytest.mark.parametrize("shape", [(), (1,), (5,), (5, 1)])
def test_fp8_without_blocks_has_a_scale_for_the_tensor_or_for_each_row(shape):
    weight, scales = torch.randn(5, 7).to(torch.float8_e4m3fn), torch.rand(shape)
    tensors = {"layer.weight": weight, "layer.weight_scale": scales}
    found = read_weight(read_scheme({"quant_method": "fp8"}), "layer", (5, 7), tensors.get)
    assert found.equal(weight.float() * scales.reshape(-1, 1))


def first_set_to(value):
    def change(tensor):
        changed = tensor.float()
        changed.view(-1)[0] = value
        return changed.to(tensor.dtype)

    return change


DAMAGE = {
    "is missing": lambda tensor: None,
    "has the shape": lambda tensor: torch.cat([tensor, tensor]),
    "is torch.float64": lambda tensor: tensor.double(),
}
NEEDED = {
    "gptq-act-order": ("qweight", "qzeros", "scales", "g_idx"),
    "awq-gemm": ("qweight", "qzeros", "scales"),
    "ct-mixed": ("weight_packed", "weight_scale", "weight_zero_point"),
    "ct-2025-act-order": ("weight_g_idx",),
    "ct-w8a8": ("weight", "weight_scale"),
    "ct-fp8": ("weight", "weight_scale"),
}


@pytest.mark.parametrize(
    ("name", "part", "change", "fault"),
    [
        *(
            (name, part, change, fault)
            for name, parts in NEEDED.items()
            for part in parts
            for fault, change in DAMAGE.items()
        ),
        ("gptq-experts", "g_idx", first_set_to(2), "does not divide"),
        ("gptq-experts", "g_idx", first_set_to(-1), "does not divide"),
        ("gptq-int4", "g_idx", first_set_to(1), "does not divide"),
        ("gptq-int4", "scales", first_set_to(torch.nan), "has values that are not finite"),
        ("ct-int4", "weight_scale", first_set_to(torch.inf), "has values that are not finite"),
        ("ct-int4", "weight_shape", first_set_to(3), "is not the"),
        ("ct-fp8", "weight", first_set_to(torch.nan), "has values that are not finite"),
    ],
)
def test_a_damaged_tensor_is_named(name, part, change, fault):
    tensors = tensors_of(name)
    tensors[f"{OUT}.{part}"] = change(tensors[f"{OUT}.{part}"])
    with pytest.raises(LoadError, match=f"{OUT}.{part} {fault}"):
        read(name, OUT, tensors)


@pytest.mark.parametrize("settings", [{"bits": 8}, {"group_size": 64}, {"quant_method": "awq"}])
def test_a_config_that_is_not_the_tensors_is_refused(settings):
    formats = dict.fromkeys(("format", "checkpoint_format"))
    with pytest.raises(LoadError, match=r"has the shape .* where config\.json calls for"):
        read("gptq-int4", DOWN, **settings, **formats)
