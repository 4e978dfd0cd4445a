"""With one tensor, key or side file changed, a loader gives the reference's logits or refuses.

The reference is transformers, or peft, on the changed files. Where it drops a tensor or makes one
up there is no right result, so the model must be refused.
"""

import random
import shutil
from typing import NamedTuple

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from deployments.backends.hf.weights import check_pretrained
from deployments.backends.native.generate import load_parts
from deployments.backends.vllm.checks import check_files
from deployments.engine.interfaces import Chunk
from deployments.errors import LoadError
from tests.support.edited_models import edit_json, edit_tensors
from tests.support.families import served
from tests.support.gguf_files import converted, open_runner
from tests.support.models import cpu_share, plain_logits, tiny_model
from tests.support.planning import spec
from tests.support.runner_suite import random_tokens
from tests.support.tiny_tokenizers import VOCAB_SIZE, save_byte_level

TEXT = random_tokens(0, 40)
WEIGHTS, ADAPTER_WEIGHTS = "model.safetensors", "adapter_model.safetensors"
HARMLESS = ("mtp.fc.weight", "v_head.summary.weight", "model.rotary_emb.inv_freq")
ROPE = {"rope_theta": 1e4, "factor": 4.0}
KEYS = {
    "llama": {
        "num_hidden_layers": [1, 3],
        "num_attention_heads": [2],
        "num_key_value_heads": [4],
        "intermediate_size": [96],
        "hidden_act": ["gelu"],
        "rms_norm_eps": [0.01],
        "attention_bias": [True],
        "mlp_bias": [True],
        "tie_word_embeddings": [True],
        "is_causal": [False],
        "sliding_window": [12],
        "rope_parameters": [ROPE | {"rope_type": each} for each in ("default", "linear", "yarn")]
        + [{"rope_type": "default", "rope_theta": 50.0}],
        "quantization_config": [{"quant_method": "exl2"}, {"bits": 4}],
    },
    "gpt2": {
        "n_layer": [1, 3],
        "n_head": [2],
        "num_attention_heads": [2],
        "activation_function": ["gelu", "relu"],
        "layer_norm_epsilon": [0.01],
        "scale_attn_weights": [False],
        "scale_attn_by_inverse_layer_idx": [True],
        "tie_word_embeddings": [False],
        "add_cross_attention": [True],
        "is_causal": [False],
    },
}
ADAPTER_KEYS = {
    "r": [4],
    "lora_alpha": [32],
    "use_rslora": [True],
    "use_dora": [True],
    "lora_bias": [True],
    "lora_dropout": [0.5],
    "alpha_pattern": [{"q_proj": 2}],
    "layers_to_transform": [[0]],
    "target_modules": [["q_proj"], ["q_proj", "v_proj", "k_proj"]],
    "modules_to_save": [["norm"]],
    "trainable_token_indices": [[5]],
    "layer_replication": [[[0, 2], [1, 2]]],
    "init_lora_weights": ["pissa", "olora", "gaussian"],
}


class Change(NamedTuple):
    name: str
    apply: object  # to the folder
    outcome: str = "either"  # or "served", or "refused"


def tensor_changes(folder, file, rng):
    tensors = load_file(folder / file)

    def change(verb, edits, outcome):
        return Change(f"{verb} {[*edits]}", lambda at: edit_tensors(at / file, edits), outcome)

    matrices = sorted(name for name, tensor in tensors.items() if tensor.ndim == 2)
    layers = [name for name in matrices if ".0." in name or ".1." in name]
    for name in rng.sample(matrices, 2):
        yield change("drop", {name: None}, "refused")
    name = rng.choice(matrices)
    yield change("negate", {name: -tensors[name]}, "served")
    name = rng.choice(layers)
    yield change("cut", {name: tensors[name][:-1]}, "refused")
    for suffix in ("_scale", "_extra"):
        yield change("add", {rng.choice(layers) + suffix: torch.tensor(2.0)}, "refused")
    name = rng.choice(layers)
    if (bias := name.replace(".weight", ".bias")) not in tensors:
        yield change("add", {bias: torch.ones(len(tensors[name]))}, "refused")
    if file == WEIGHTS:
        yield change("round", {name: (100 * tensors[name]).to(torch.int8)}, "refused")
        yield change("add", {"lm_head.weight": torch.randn(VOCAB_SIZE, 64)}, "served")
        for name in HARMLESS:
            yield change("add", {name: torch.ones(8)}, "served")


def key_changes(file, keys):
    for key, values in keys.items():
        for edits in ({key: value} for value in values):
            yield Change(str(edits), lambda at, edits=edits: edit_json(at / file, **edits))


def leave_old_shard(folder):
    old = {name: -tensor for name, tensor in load_file(folder / WEIGHTS).items()}
    save_file(old, folder / "model_old.safetensors")


def save_lora(base, folder):
    lora = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    if base.joinpath("config.json").read_text().count("gpt2"):
        lora = LoraConfig(target_modules=["c_attn"], init_lora_weights=False, fan_in_fan_out=True)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora).save_pretrained(folder)


LOADERS = {
    "transformers": lambda folder: served(folder).runner,
    "llama_cpp": lambda folder: open_runner(converted(folder)),
    "native": lambda folder: load_parts(spec(folder, "gpt"), cpu_share("native"))[0].runner,
    # These two load the files themselves, so only the checks before them can run here.
    "vllm": lambda folder: check_files(spec(folder)),
    "onnx": lambda folder: check_pretrained(AutoModelForCausalLM, folder, spec(folder)),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    for model_type in KEYS:
        tiny_model(model_type, vocab_size=VOCAB_SIZE).save_pretrained(root / model_type)
        save_byte_level(root / model_type)
    save_lora(root / "llama", root / "adapter")
    return root


def plain(folder):
    """Its logits, or None if transformers cannot use every tensor and no others."""
    try:
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    except (RuntimeError, ValueError):
        return None
    unused = report["unexpected_keys"] - {*HARMLESS}
    return None if report["missing_keys"] or unused else plain_logits(model, TEXT)


def check(original, folder, change, backends, reference):
    shutil.copytree(original, folder)
    change.apply(folder)
    expected = None if change.outcome == "refused" else reference(folder)
    for backend in backends:
        case = f"{backend}, after {change.name}"
        try:
            runner = LOADERS[backend](folder)
        except LoadError as error:
            assert change.outcome != "served", f"{case}: {error}"
            continue
        assert expected is not None, f"{case}: it was not refused"
        if runner:
            logits = runner.forward([Chunk(0, 0, TEXT, len(TEXT))])
            torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0, msg=case)


@pytest.mark.parametrize(
    ("model_type", "backends"),
    [
        ("llama", ["transformers", "llama_cpp", "vllm", "onnx"]),
        ("gpt2", ["native", "transformers"]),
    ],
)
def test_one_change_to_a_model(originals, tmp_path, model_type, backends):
    original = originals / model_type
    torch.manual_seed(0)
    changes = [
        *tensor_changes(original, WEIGHTS, random.Random(0)),
        *key_changes("config.json", KEYS[model_type]),
        Change("an earlier save's weights", leave_old_shard),
        Change("an adapter beside the weights", lambda at: save_lora(original, at)),
        Change("nothing", lambda at: None, "served"),
    ]
    for index, change in enumerate(changes):
        check(original, tmp_path / str(index), change, backends, plain)


def test_one_change_to_an_adapter(originals, tmp_path):
    def with_peft(folder):
        base = AutoModelForCausalLM.from_pretrained(originals / "llama")
        try:
            tuned = PeftModel.from_pretrained(base, folder, strict_adapter_check="error")
        except (RuntimeError, KeyError):
            return None
        return plain_logits(tuned, TEXT)

    def key(outcome, **edits):
        return Change(
            str(edits), lambda at: edit_json(at / "adapter_config.json", **edits), outcome
        )

    changes = [
        *tensor_changes(originals / "adapter", ADAPTER_WEIGHTS, random.Random(0)),
        *key_changes("adapter_config.json", ADAPTER_KEYS),
        key("refused", use_next_years_lora=True),
        key("refused", peft_type="NEXT_YEARS"),
        key("refused", init_lora_weights="lora_ga"),
        key("served", use_next_years_lora=False, merge_weights=True),
    ]
    for index, change in enumerate(changes):
        check(originals / "adapter", tmp_path / str(index), change, ["transformers"], with_peft)
