"""GPTQ, AWQ and compressed-tensors checkpoints on our engine, with no quantiser's library."""

from importlib.util import find_spec

import pytest
import torch
from transformers import AutoModelForCausalLM

from deployments import LLM
from deployments.backends.hf.generate import load_runner
from deployments.engine.interfaces import Chunk
from deployments.errors import LoadError
from deployments.sizing.backend_descriptor import Runtimes
from deployments.sizing.model_shape import read_shape
from deployments.sizing.shares import choose_backend, share_notes, wanted_share
from tests.support.models import cpu_share, plain_logits, tiny_model
from tests.support.planning import spec
from tests.support.quantized_checkpoints import (
    FOLDER,
    NAMES,
    expected,
    move_settings_aside,
    relative_error,
    round_to_gptq,
    save_checkpoint,
    tensors_of,
)
from tests.support.runner_suite import random_tokens

UP = "model.layers.0.mlp.up_proj"


def error_of(folder, name):
    served, _ = load_runner(spec(folder), cpu_share(max_context=128))
    assert served.execution.layers == "c"
    tokens, logits = expected(name)
    return relative_error(served.runner.forward([Chunk(0, 0, tokens, len(tokens))]), logits)


@pytest.mark.parametrize("name", NAMES)
def test_the_logits_are_those_of_the_formats_own_tool(name):
    assert error_of(FOLDER / name, name) < 0.03  # the kernels round activations to 8 bits


@pytest.mark.parametrize("name", ["gptq-act-order", "awq-gemm"])
def test_an_old_checkpoint_has_its_settings_aside_and_a_pickle(tmp_path, name):
    move_settings_aside(save_checkpoint(name, tmp_path))
    (tmp_path / "model.safetensors").unlink()
    torch.save(tensors_of(name), tmp_path / "pytorch_model.bin")
    assert error_of(tmp_path, name) < 0.03


FAMILIES = {
    "phi3": {},  # with merged matrices
    "gemma3_text": {},
    "mixtral": {"num_local_experts": 2},  # with other names for its experts
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_other_families_with_an_order_for_each_layer(tmp_path, model_type):
    floats, tokens = tmp_path / "floats", random_tokens(0, 20)
    tiny_model(model_type, **FAMILIES[model_type]).save_pretrained(floats)
    served, _ = load_runner(spec(round_to_gptq(floats, tmp_path / "gptq")), cpu_share())
    logits = plain_logits(AutoModelForCausalLM.from_pretrained(floats), tokens)
    assert served.execution.layers == "c"
    assert relative_error(served.runner.forward([Chunk(0, 0, tokens, 20)]), logits) < 0.04


def test_autogptqs_file_name_and_zero_biases(tmp_path):
    tensors = tensors_of("gptq-int4") | {f"{UP}.bias": torch.zeros(128).half()}
    move_settings_aside(save_checkpoint("gptq-int4", tmp_path, tensors))
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    assert error_of(tmp_path, "gptq-int4") < 0.03


@pytest.mark.parametrize("name", ["gptq-int4", "awq-gemm"])
def test_without_our_kernels_it_takes_the_gptq_extra(tmp_path, name):
    model = spec(move_settings_aside(save_checkpoint(name, tmp_path)))
    share = cpu_share(max_context=128, kernels="plain")
    if not find_spec("gptqmodel"):
        with pytest.raises(LoadError, match="`gptq` extra"):
            load_runner(model, share)
        return
    runner, (tokens, logits) = load_runner(model, share)[0].runner, expected(name)
    assert runner.rewinds
    assert relative_error(runner.forward([Chunk(0, 0, tokens, len(tokens))]), logits) < 0.05


def test_a_folder_generates_with_no_setting(tmp_path):
    tokens, logits = expected("gptq-experts")
    best, second = logits.topk(2).values.T
    end = int((best - second).argmax())  # where rounding cannot change the choice
    with LLM(save_checkpoint("gptq-experts", tmp_path)) as llm:
        prompt = " ".join(f"w{token}" for token in tokens[: end + 1])
        assert llm.generate(prompt, max_tokens=1, temperature=0).tokens == [logits[end].argmax()]


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({f"{UP}.qzeros": None}, f"{UP}.qzeros is missing"),
        ({f"{UP}.{part}": None for part in ("qweight", "qzeros", "scales", "g_idx")}, "up_proj"),
        ({f"{UP}.scales": torch.full((2, 128), torch.nan)}, "not finite"),
        ({f"{UP}.weight": torch.zeros(128, 64)}, "would ignore"),
        ({f"{UP}.bias": torch.ones(128)}, "would ignore"),
        ({"model.layers.1.mlp.up_proj.scales": torch.ones(2, 128)}, "would ignore"),
    ],
)
def test_damaged_tensors_are_refused(tmp_path, change, fault):
    tensors = {k: v for k, v in (tensors_of("gptq-int4") | change).items() if v is not None}
    with pytest.raises(LoadError, match=fault):
        load_runner(
            spec(save_checkpoint("gptq-int4", tmp_path, tensors)), cpu_share(max_context=128)
        )


def test_a_truncated_file_is_refused(tmp_path):
    file = save_checkpoint("awq-gemm", tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(LoadError, match=r"model\.safetensors .* is damaged"):
        load_runner(spec(tmp_path), cpu_share(max_context=128))


@pytest.mark.parametrize("name", NAMES)
def test_the_plan_takes_our_engine_on_a_cpu_and_vllm_on_a_gpu_where_it_can(name):
    model = spec(FOLDER / name)
    shape, everything = read_shape(model), Runtimes(on_cpu=Runtimes().on_gpu)
    assert choose_backend(model, shape, "cpu", everything) == "transformers"
    notes = share_notes(model, shape, wanted_share(model, shape, "transformers", "cpu"))
    is_fp8 = name == "ct-fp8"
    assert notes == ["transformers expands its compressed-tensors weights to float32"] * is_fp8
    lacks_kernel = name in ("ct-2025-act-order", "gptq-act-order", "gptq-experts", "gptq-v2-mixed")
    assert choose_backend(model, shape, "cuda", everything) == (
        "transformers" if lacks_kernel else "vllm"
    )


def test_vllm_is_given_16_bits_even_on_a_cpu():
    model = spec(FOLDER / "awq-gemm")
    assert wanted_share(model, read_shape(model), "vllm", "cpu").dtype == "float16"
