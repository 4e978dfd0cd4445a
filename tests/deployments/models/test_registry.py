"""Which configs and files get a description, and what happens to the others."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from deployments.engine.interfaces import Chunk
from deployments.errors import LoadError
from deployments.models import families, registry
from deployments.sizing.model_shape import read_shape
from deployments.sizing.shares import expected_info
from tests.support.edited_models import edit_json, edit_tensors
from tests.support.families import served, tiny
from tests.support.kernels import needs_kernels
from tests.support.models import cpu_share, plain_logits, tiny_model
from tests.support.planning import spec
from tests.support.runner_suite import random_tokens

pytestmark = needs_kernels

TEXT = random_tokens(0, 40)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 32}


def check(folder, layers, share=None):
    """It equals transformers on these files, on the path that the plan names."""
    loaded, share = served(folder, share), share or cpu_share()
    assert loaded.execution.layers == layers, loaded.execution.reasons
    planned = expected_info(spec(folder), read_shape(spec(folder)), share)
    assert (
        loaded.execution.info().items() >= {k: planned[k] for k in ("kernels", "execution")}.items()
    )
    plain = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    found = loaded.runner.forward([Chunk(0, 0, TEXT, len(TEXT))])
    torch.testing.assert_close(found, plain_logits(plain, TEXT), atol=3e-4, rtol=0)
    return planned


def save_with(folder, name, removed=(), **keys):
    tiny(name).save_pretrained(folder)
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps({k: v for k, v in config.items() if k not in removed} | keys))


def test_a_family_in_one_short_file_runs_on_both_executors(tmp_path, monkeypatch):
    model = tiny_model("olmo2", num_attention_heads=1, num_key_value_heads=1)
    model.save_pretrained(tmp_path / "model")
    assert "no description of olmo2" in check(tmp_path / "model", "transformers").kernels_reason
    file = Path(shutil.copy(Path(__file__).with_name("toy_family.py"), tmp_path))
    assert len(file.read_text().splitlines()) < 80
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    monkeypatch.setattr(registry, "all_families", registry.all_families.__wrapped__)
    check(tmp_path / "model", "c")
    check(tmp_path / "model", "torch", cpu_share(kernels="plain"))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        (
            "llama",
            {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3, **SHORT}},
        ),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}, "is_llama_config": True}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0, **SHORT}}),
        (
            "qwen3",
            {"rope_scaling": {"type": "yarn", "factor": 4.0, "mscale": 1, "mscale_all_dim": 2}},
        ),
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        (
            "gemma3",
            {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0, "rope_theta": 900.0},
        ),
        ("gemma4", {"global_head_dim": 32}),
        ("mixtral", {}),
        ("gpt-oss", {}),
        ("lfm2", {"full_attn_idxs": [1], "block_ff_dim": 128}),
        ("qwen3.5", {"full_attention_interval": 2}),
    ],
)
def test_configs_as_older_releases_saved_them(tmp_path, name, keys):
    derived = ["rope_parameters", "partial_rotary_factor", "per_layer_config"]
    save_with(tmp_path, name, derived + ["layer_types"] * (name != "gemma4"), **keys)
    assert check(tmp_path, "c").kernels_reason is None


@pytest.mark.parametrize(
    ("name", "keys", "reason"),
    [
        ("llama", {"hidden_act": "relu"}, "its hidden_act is relu"),
        (
            "llama",
            {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
            "RoPE is of the type dynamic",
        ),
        ("gpt-oss", {"swiglu_limit": 0.5}, "it sets swiglu_limit to 0.5"),
        ("gemma3", {"attn_logit_softcapping": 0.5}, "it sets attn_logit_softcapping"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_a_config_that_no_description_has_goes_to_transformers(tmp_path, name, keys, reason):
    save_with(tmp_path, name, **keys)
    assert reason in check(tmp_path, "transformers").kernels_reason


@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral"])
def test_experts_that_are_saved_as_one_tensor(tmp_path, name):
    tiny(name).save_pretrained(tmp_path, save_original_format=False)
    check(tmp_path, "c")


def test_a_pickle_is_read_by_transformers_and_run_by_us(tmp_path):
    (model := tiny("gemma3")).config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    check(tmp_path, "c")


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize(
    ("tensor", "value", "message"),
    [
        ("layers.1.mlp.down_proj.weight", torch.full((64, 128), torch.nan), "not finite"),
        ("layers.1.input_layernorm.weight", torch.full((64,), torch.inf), "not finite"),
        ("layers.1.self_attn.q_norm.weight", torch.ones(41), "shape"),
        ("layers.1.self_attn.k_proj.weight", None, "lacks"),
    ],
)
def test_damaged_weights_are_named(tmp_path, kernels, tensor, value, message):
    tiny("qwen3").save_pretrained(tmp_path)
    edit_tensors(tmp_path / "model.safetensors", {f"model.{tensor}": value})
    with pytest.raises(LoadError, match=message) as caught:
        served(tmp_path, cpu_share(kernels=kernels))
    assert tensor in str(caught.value)


@pytest.mark.parametrize(
    "keys", [{"num_key_value_heads": 3}, {"num_hidden_layers": 10**9}, {"head_dim": "wide"}]
)
def test_an_impossible_config_never_reaches_the_kernels(tmp_path, keys):
    tiny("qwen3").config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **keys)
    with pytest.raises(registry.Inexact):
        registry.describe(json.loads((tmp_path / "config.json").read_text()))
