import json

import gguf
import pytest
import torch

from deployments.backends.llama.convert import TYPES, convert
from deployments.engine.interfaces import Chunk
from deployments.errors import LoadError
from deployments.files.sources import Source
from tests.support.gguf_files import converted, open_runner, save_model
from tests.support.models import plain_logits
from tests.support.runner_suite import random_tokens

TEXT = random_tokens(0, 100)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def logits_of(path):
    return open_runner(path).forward([Chunk(0, 0, TEXT, len(TEXT))])


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
        ("llama", {"rope_parameters": LLAMA3_ROPE}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 32}),
    ],
)
def test_f32_gives_the_logits_of_transformers(tmp_path, model_type, settings):
    expected = plain_logits(save_model(tmp_path, model_type, **settings), TEXT)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    torch.testing.assert_close(logits_of(converted(tmp_path)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("quantization", TYPES[1:])
def test_each_type_gives_the_logits_of_its_rounded_weights(tmp_path, quantization):
    model = save_model(tmp_path)
    head_type = "q8_0" if quantization.startswith("q") else quantization
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            kind = gguf.GGMLQuantizationType[
                (quantization if "layers" in name else head_type).upper()
            ]
            weight.data = torch.tensor(
                gguf.dequantize(gguf.quantize(weight.data.numpy(), kind), kind)
            )
    path, expected = converted(tmp_path, quantization), plain_logits(model, TEXT)
    # What is left is llama.cpp's rounding of the activations, to 8 bits at the least.
    assert (logits_of(path) - expected).norm() / expected.norm() < 0.03
    types = {t.name: t.tensor_type.name.lower() for t in gguf.GGUFReader(path).tensors}
    assert types["blk.1.ffn_up.weight"] == quantization
    assert types["output.weight"] == head_type


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config.json", {"model_type": "gemma2"}, "architecture is 'gemma2'"),
        ("config.json", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ("config.json", {"hidden_act": "gelu"}, "activation 'gelu'"),
        ("config.json", {"model_type": "mistral", "sliding_window": 64}, "sliding window"),
        ("config.json", {"quantization_config": {"quant_method": "gptq"}}, "quantised already"),
        ("config.json", {"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is not"),
        ("config.json", {"num_hidden_layers": 1}, "has model.layers.1"),
        ("config.json", {"intermediate_size": 96}, "gate_proj.weight has the shape"),
        ("config.json", {"hidden_size": "wide"}, "hidden_size"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}, "pre-tokenizer.*Whitespace"),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "normalizer.*Lowercase"),
        ("tokenizer.json", {"model": None}, "tokenizer"),
    ],
)
def test_what_would_not_be_exact_is_refused(tmp_path, file, changes, cause):
    save_model(tmp_path)
    edit(tmp_path / file, **changes)
    with pytest.raises(LoadError, match=cause):
        converted(tmp_path)


def test_an_unusable_type_is_refused(tmp_path):
    save_model(tmp_path, intermediate_size=100)
    with pytest.raises(LoadError, match=r"multiple of 32.*down_proj"):
        converted(tmp_path, "q8_0")
    with pytest.raises(LoadError, match=r"'q4_k' is not one of.*q4_0"):
        converted(tmp_path, "q4_k")


def test_damaged_and_missing_files_are_named(tmp_path):
    save_model(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(LoadError, match=r"no tokenizer\.json"):
        converted(tmp_path)
    shard = min(tmp_path.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(LoadError, match=f"{shard.name} is damaged"):
        converted(tmp_path)


def test_a_failure_half_way_keeps_the_old_file(tmp_path):
    model = save_model(tmp_path / "model")
    model.lm_head.weight.data[0, 0] = 1e6
    model.save_pretrained(tmp_path / "model")
    out = tmp_path / "out.gguf"
    out.write_text("old")
    with pytest.raises(LoadError, match=r"lm_head\.weight has values that F16 cannot hold"):
        convert(Source(tmp_path / "model"), out, "f16")
    assert out.read_text() == "old"
    assert {path.name for path in tmp_path.iterdir()} == {"model", "out.gguf"}
