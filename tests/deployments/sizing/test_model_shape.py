"""Shapes read from headers agree with the models that transformers really builds."""

import json
import os
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from deployments.errors import LoadError
from deployments.files import tensor_headers
from deployments.files.sources import Source
from deployments.sizing.model_shape import from_config, read_shape
from tests.deployments.backends.hf import architectures
from tests.support.gguf_files import converted, save_model
from tests.support.models import GPT2, MINILM, SMOL, fetch, tiny_model
from tests.support.planning import CONFIGS, spec, write_model
from tests.support.tiny_rerankers import save_kalm

ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "gemma2": {"head_dim": 8},
    "mixtral": {"num_local_experts": 4},
    "gpt2": {"num_key_value_heads": None},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_parameters_and_kv_equal_the_real_model(tmp_path, model_type):
    model = tiny_model(model_type, **ARCHITECTURES[model_type])
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    shape = read_shape(spec(tmp_path))
    cache = model(torch.tensor([[3, 4, 5]]), use_cache=True).past_key_values
    cached = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    assert shape.parameters == model.num_parameters()
    assert shape.kv_elements_per_token * 3 == sum(c.keys.numel() + c.values.numel() for c in cached)
    assert (shape.state_elements > 0) == (model_type == "lfm2")
    assert (shape.context_limit, shape.dtype) == (512, "float32")


@pytest.mark.parametrize("name", ["shared-kv", *architectures.HYBRID])
def test_kv_and_state_equal_the_real_caches(tmp_path, name):
    model = architectures.tiny(name)
    model.config.save_pretrained(tmp_path)
    shape = from_config(json.loads((tmp_path / "config.json").read_text()))
    output = model(torch.tensor([[3]]), use_cache=True)
    layers = (output.get("past_key_values") or output["cache_params"]).layers
    cached = [layer for layer in layers if getattr(layer, "keys", None) is not None]
    assert shape.kv_elements_per_token == sum(c.keys.numel() + c.values.numel() for c in cached)
    kinds = [getattr(each, k, {}) for each in layers for k in ("conv_states", "recurrent_states")]
    state = sum(x.numel() for kind in kinds for x in kind.values() if x is not None)
    assert state <= shape.state_elements <= 1.3 * state


def test_published_forms_of_configs():
    gemma4 = CONFIGS["135m"] | architectures.GEMMA4 | {"num_kv_shared_layers": 0}
    assert from_config(gemma4).kv_elements_per_token == 2 * 3 * 2 * (16 + 32)
    gemma4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    assert from_config(gemma4).kv_elements_per_token == 2 * 2 * (3 * 16 + 32)

    nemotron = CONFIGS["135m"] | {"layers_block_type": ["mamba", "attention", "mlp", "moe"]}
    del nemotron["num_hidden_layers"]
    shape = from_config(nemotron)
    assert (shape.layers, shape.kv_elements_per_token) == (4, 2 * 3 * 64)

    sparse = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34}
    shape = from_config({"model_type": "gemma3", "text_config": sparse})
    assert (shape.vocab_size, shape.kv_elements_per_token) == (262208, 34 * 4 * 2 * 256)


@pytest.mark.parametrize(
    ("source", "parameters", "dtype"),
    [
        (SMOL, 134_515_008, "bfloat16"),
        (GPT2, 124_439_808, "float32"),
        (MINILM, 22_713_601, "float32"),
    ],
)
def test_real_checkpoints_and_their_configs_alone(source, parameters, dtype):
    config = json.loads((fetch(source) / "config.json").read_text())
    shape = read_shape(spec(source))
    assert (shape.parameters, shape.dtype) == (parameters, dtype)
    assert from_config(config).parameters == pytest.approx(parameters, rel=0.02)


def test_nested_configs(tmp_path):
    wrapped = {
        "model_type": "llava",
        "vision_config": {"hidden_size": 8},
        "text_config": CONFIGS["8b"],
    }
    assert from_config(wrapped) == replace(
        from_config(CONFIGS["8b"]), model_type="llava", architecture=""
    )
    kalm = read_shape(spec(save_kalm(tmp_path), "reranker"))
    decoder = json.loads((tmp_path / "config.json").read_text())["decoder"]
    assert (kalm.model_type, kalm.hidden_size) == ("t5gemma2", decoder["hidden_size"])


def test_context_limits():
    roberta = CONFIGS["bert"] | {"model_type": "xlm-roberta", "max_position_embeddings": 514}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
    assert from_config(roberta).context_limit == 512
    assert from_config(CONFIGS["135m"] | {"rope_scaling": yarn}).context_limit == 32768


def test_a_gguf_file_agrees_with_its_source(tmp_path):
    save_model(tmp_path)
    path = converted(tmp_path, "q8_0")
    original, shape = read_shape(spec(tmp_path)), read_shape(spec(path))
    assert (shape.format, shape.quant_method) == ("gguf", "q8_0")
    for name in ("parameters", "kv_elements_per_token", "context_limit", "vocab_size"):
        assert getattr(shape, name) == getattr(original, name)
    assert shape.stored_bytes == pytest.approx(shape.parameters * 34 / 32, rel=0.01)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_nanogpt_checkpoint_is_read_without_running_its_pickle(tmp_path):
    settings = {"n_layer": 2, "n_head": 2, "n_embd": 16, "block_size": 64, "vocab_size": 100}
    embedding = torch.zeros(100, 16, dtype=torch.float16)
    state = {"_orig_mod.transformer.wte.weight": embedding, "_orig_mod.lm_head.weight": embedding}
    saved = {"model": state, "model_args": settings, "extra": MakesAFolder(tmp_path / "ran")}
    torch.save(saved, tmp_path / "ckpt.pt")
    shape = read_shape(spec(tmp_path, "gpt"))
    assert (shape.is_bare_gpt, shape.context_limit) == (True, 64)
    assert (shape.parameters, shape.dtype) == (1600, "float16")
    assert not (tmp_path / "ran").exists()


def test_a_ready_onnx_file_weighs_what_it_holds(tmp_path):
    folder = write_model(tmp_path / "m", CONFIGS["bert"])
    (folder / "model.onnx").write_bytes(bytes(100))
    (folder / "model.onnx_data").write_bytes(bytes(900))
    shape = read_shape(spec(folder / "model.onnx", "reranker"))
    assert (shape.format, shape.stored_bytes) == ("onnx", 1000)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", b"version https://git-lfs", "model.safetensors .* is damaged"),
        ("model.safetensors", b"\x40" + bytes(9), "ends within its header"),
        ("config.json", b"{", "config.json .* describes no model"),
        ("config.json", b"[]", "describes no model"),
        ("config.json", b'{"hidden_size": Infinity}', "its hidden_size is inf, and no whole"),
        (
            "config.json",
            json.dumps({**CONFIGS["bert"], "quantization_config": {"bits": "N/A"}}).encode(),
            "its bits is 'N/A', and no whole number",
        ),
        ("config.json", b'{"hidden_size": 8}', "has no num_hidden_layers"),
        ("m.gguf", b"GGML....", "not GGUF"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    folder = write_model(tmp_path / "m", CONFIGS["135m"])
    (folder / name).write_bytes(content)
    with pytest.raises(LoadError, match=message):
        read_shape(spec(folder / name if name.endswith(".gguf") else folder))


def test_a_header_is_read_from_a_server_without_range_requests(tmp_path, monkeypatch):
    tiny_model("llama").save_pretrained(tmp_path)
    expected = tensor_headers.read_header(Source(tmp_path), "model.safetensors")
    os.truncate(tmp_path / "model.safetensors", 1 << 40)  # sparse, and too long to download
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    )
    server.handle_error = lambda *_: None  # the reader hangs up early, as it should
    threading.Thread(target=server.serve_forever, daemon=True).start()
    root = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(tensor_headers, "hf_hub_url", lambda _, name, revision: f"{root}/{name}")
    monkeypatch.setattr(tensor_headers, "build_hf_headers", dict)
    try:
        assert (
            tensor_headers.read_header(Source(repo_id="not/cached"), "model.safetensors")
            == expected
        )
    finally:
        server.shutdown()
        server.server_close()
