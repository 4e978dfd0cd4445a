"""Which quantised checkpoints go to vLLM, and what is checked first. None of this needs vLLM."""

import pytest

from deployments.backends.vllm import quantized
from deployments.backends.vllm.checks import check_files
from deployments.errors import LoadError
from deployments.files.sources import Source
from deployments.sizing.compatibility import refusal
from deployments.sizing.model_shape import read_shape
from tests.support.models import tiny_model
from tests.support.planning import spec
from tests.support.quantized_checkpoints import (
    FOLDER,
    NAMES,
    move_settings_aside,
    save_checkpoint,
    tensors_of,
)

UP = "model.layers.0.mlp.up_proj"


def refusal_of(folder, device, **settings):
    model = spec(folder, **settings)
    return refusal(model, read_shape(model), "vllm", device)


def test_the_plan_refuses_what_vllm_has_no_kernel_for(tmp_path):
    refused = {name: why for name in NAMES if (why := refusal_of(FOLDER / name, "cuda"))}
    assert {name: why.split(" for ")[1] for name, why in refused.items()} == {
        "ct-2025-act-order": "weights with act-order. Use transformers",
        "gptq-act-order": "weights with act-order. Use transformers",
        "gptq-experts": "weights with act-order. Use transformers",
        "gptq-v2-mixed": "asymmetric GPTQ. Use transformers",
    }
    assert "groups of 256" in refusal_of(
        save_checkpoint("gptq-int4", tmp_path, group_size=256), "cuda"
    )
    assert "packed 8-bit" in refusal_of(FOLDER / "ct-mixed", "cpu")
    assert "16 bits only" in refusal_of(FOLDER / "awq-gemm", "cuda", dtype="float32")


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_passes_as_its_tool_saved_it(name):
    check_files(spec(FOLDER / name))
    assert quantized.side_file_arguments(Source.of(spec(FOLDER / name))) == {}


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("gptq-int4", "qweight"),
        ("awq-gemm", "qzeros"),
        ("ct-mixed", "weight_zero_point"),
        ("ct-w8a8", "weight_scale"),
        ("ct-fp8", "weight_scale"),
    ],
)
def test_a_missing_part_of_a_layer_is_named(tmp_path, name, part):
    tensors = tensors_of(name)
    del tensors[f"{UP}.{part}"]
    with pytest.raises(LoadError, match=f"but no {UP}.{part}"):
        check_files(spec(save_checkpoint(name, tmp_path, tensors)))


@pytest.mark.parametrize(("name", "method"), [("gptq-int4", "gptq"), ("awq-gemm", "awq")])
def test_vllm_is_told_of_settings_beside_config_json(tmp_path, name, method):
    model = spec(move_settings_aside(save_checkpoint(name, tmp_path)))
    check_files(model)
    assert quantized.side_file_arguments(Source.of(model)) == {"quantization": method}
    tiny_model("llama").save_pretrained(tmp_path)  # floats, with that file left behind
    assert quantized.side_file_arguments(Source.of(model)) == {}


def test_4_bits_are_refused_on_a_cpu_where_every_request_would_fail(monkeypatch):
    monkeypatch.setattr(quantized.DESCRIPTOR, "installed_devices", lambda: {"cpu"})
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "AVX2")
    check_files(spec(FOLDER / "ct-w8a8"))
    with pytest.raises(LoadError, match="needs AVX-512"):
        check_files(spec(FOLDER / "ct-int4"))
