"""Which backend a GGUF file gets, and what becomes of a damaged one."""

import math
import re
from contextlib import closing
from importlib.resources import files

import gguf
import numpy as np
import pytest
import yaml

from deployments import LLM
from deployments.backends.loading import load_model
from deployments.backends.native import gguf as native_gguf
from deployments.engine.interfaces import Chunk
from deployments.errors import LoadError
from deployments.sizing import hardware
from deployments.sizing.backend_descriptor import Runtimes, installed_runtimes
from deployments.sizing.model_shape import read_shape
from deployments.sizing.shares import PlanError, explain_backend, standalone_share
from tests.support.gguf_architectures import YARN
from tests.support.gguf_files import write_random
from tests.support.kernels import needs_kernels
from tests.support.planning import spec

pytestmark = needs_kernels


@pytest.fixture
def write(tmp_path):
    return lambda name="llama", **changes: write_random(tmp_path / "model.gguf", name, **changes)


def choice(path, device="cpu", runtimes=None, **settings):
    model = spec(path, **settings)
    return explain_backend(model, read_shape(model), device, runtimes or Runtimes(), 0)


def load(path, **settings):
    model = spec(path, device="cpu", **settings)
    return load_model(model, [standalone_share(model)])


def test_auto_takes_native_and_says_so(write):
    backend, note = choice(path := write(width=256, types=["Q4_K"]))
    assert backend == "native" and "it runs on native" in note
    share = standalone_share(spec(path, backend="native", device="cpu"))
    assert share.dtype == "float16"
    assert (
        share.kv_bytes == share.kv_tokens * 2 * (2 * 2 * 64) * 2
    )  # layers, keys and values, bytes


@pytest.mark.parametrize(
    "keys",
    [
        {"tensor_data_layout": "Meta AI original pth", "rope.scale_linear": 1.0},
        {"expert_count": 0, "expert_used_count": 0, "expert_group_count": 0},
        {"rope.scaling.type": "none", "rope.scaling.factor": 0.0, "rope.scaling.finetuned": False},
        {"attention.causal": True, "pooling_type": 0, "attention.head_count_kv": [2, 2]},
        YARN | {"rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_ext_factor": 1.0},
    ],
)
def test_keys_that_change_nothing_do_not_cost_it_the_faster_backend(write, keys):
    assert choice(write(keys=keys))[0] == "native"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"width": 256, "types": ["Q4_K", "Q2_K"]}, "its blk.0.attn_k.weight is Q2_K"),
        ({"width": 256, "types": ["Q3_K"]}, "its token_embd.weight is Q3_K"),
        ({"keys": {"attention.clamp_kqv": 8.0}}, "it sets attention.clamp_kqv to 8.0"),
        ({"keys": {"rope.scaling.attn_factor": 2.0}}, "it sets rope.scaling.attn_factor"),
        ({"keys": YARN | {"rope.scaling.yarn_log_multiplier": 1.0}}, "yarn_log_multiplier"),
        ({"keys": {"rope.scaling.type": "longrope"}}, "its RoPE scaling is longrope"),
        ({"keys": {"rope.dimension_count": 8}}, "partial_rotary_factor is 0.5"),
        ({"keys": {"attention.value_length": 8}}, "its attention.value_length is 8, not 16"),
        ({"keys": {"prism.hadamard.version": 1}}, "its weights are rotated"),
        ({"keys": {"attention.head_count_kv": [2, 1]}}, r"num_key_value_heads is \[2, 1\]"),
        ({"keys": {"attention.head_count_kv": 3}}, "4 heads of 16 over 3 keys"),
        ({"keys": {"attention.key_length": 2**32 - 1}}, "its attention.key_length is 4294967295"),
        ({"keys": {"block_count": 2**32 - 1}}, "its block_count is 4294967295"),
        ({"keys": {"block_count": 1}}, "it has blk.1.attn_norm.weight"),
        ({"keys": {"expert_count": 2**32 - 1}}, "experts is 4294967295"),
        ({"keys": {"rope.freq_base": "high"}}, "its config is not as expected"),
        ({"shapes": {"blk.0.attn_q_norm": (16,)}}, "it has blk.0.attn_q_norm.weight"),
        ({"shapes": {"blk.1.ffn_up": None}}, "it has no tensor for layers.1.mlp.up_proj"),
        ({"shapes": {"output": (259, 32)}}, r"output.weight has the shape \(259, 32\), not"),
        ({"name": "qwen35", "keys": {"rope.dimension_sections": [1, 1, 1, 1]}}, "fourth axis"),
        ({"name": "gemma4", "keys": {"attention.shared_kv_layers": 9}}, "shared_kv_layers is 9"),
    ],
)
def test_what_it_would_not_compute_exactly_stays_on_llama_cpp(write, changes, reason):
    backend, note = choice(path := write(**changes))
    assert backend == "llama_cpp" and re.search(reason, note), note
    with pytest.raises(PlanError, match=f"{reason}.*Use llama_cpp"):
        standalone_share(spec(path, backend="native", device="cpu"))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (b"qwen2", b"olmo2", "no description of olmo2"),
        (b"output_norm.weight\1\0\0\0@" + bytes(8), None, "its output_norm.weight is TYPE_200"),
    ],
)
def test_an_unknown_architecture_or_type_stays_on_llama_cpp(write, old, new, reason):
    path = write("qwen2")
    path.write_bytes(path.read_bytes().replace(old, new or old[:-1] + bytes([200])))
    backend, note = choice(path)
    assert backend == "llama_cpp" and reason in note


def test_llama_cpp_keeps_gpus_plain_kernels_and_machines_without_gcc(write, monkeypatch):
    path = write()
    assert choice(path, "cuda")[0] == "llama_cpp"
    backend, note = choice(path, kernels="plain")
    assert backend == "llama_cpp" and "kernels: plain" in note
    monkeypatch.setattr(hardware, "c_compiler", lambda: None)
    backend, note = choice(path, runtimes=installed_runtimes())
    assert backend == "llama_cpp" and "gcc" in note
    for settings, cause in [({"device": "cuda"}, "on a CPU"), ({"quantization": "int4"}, "int4")]:
        with pytest.raises(PlanError, match=cause):
            standalone_share(spec(path, backend="native", **settings))


def test_a_replica_that_cannot_build_the_kernels_hands_over(write, monkeypatch):
    monkeypatch.setattr(native_gguf, "why_no_products", lambda: "there is no gcc")
    model = spec(path := write(), device="cpu")
    share = standalone_share(spec(path, backend="native", device="cpu"))
    loaded = load_model(model, [share])
    with closing(loaded.model.engine):
        assert loaded.share.backend == "llama_cpp" and "there is no gcc" in loaded.fallback_reason
    with pytest.raises(LoadError, match=r"there is no gcc.*backend: llama_cpp"):
        load(path, backend="native")


def test_the_shipped_action_model_stays_on_llama_cpp():
    config = yaml.safe_load((files("serve_app") / "default_config.yaml").read_text())
    action = config["applications"][0]["args"]["models"]["action"]
    model = spec(**action)
    loaded = load_model(model, [standalone_share(model, "cpu")])
    with closing(loaded.model.engine):
        assert (loaded.share.backend, loaded.fallback_reason) == ("llama_cpp", None)


@pytest.mark.parametrize("keys", [{"pooling_type": 1}, {"attention.causal": False}])
@pytest.mark.parametrize("backend", ["auto", "native"])
def test_an_embedding_model_is_refused(write, keys, backend):
    path = write("qwen3-yarn", keys=keys)
    with pytest.raises(PlanError, match="embedding"):
        standalone_share(spec(path, backend=backend))
    with pytest.raises(PlanError, match=r"gguf|runs no embedding"):
        standalone_share(spec(path, "embedding", backend=backend))


def test_a_truncated_file_is_an_error(write):
    path = write()
    path.write_bytes(path.read_bytes()[:-999])
    with pytest.raises(LoadError, match=r"model.gguf is damaged: it ends within blk.1.ffn_down"):
        load(path, backend="native")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.layer_norm_rms_epsilon", math.nan),
        ("attention.layer_norm_rms_epsilon", -1.0),
        ("rope.freq_base", math.inf),
        ("rope.scaling.factor", math.nan),
    ],
)
def test_a_value_that_no_backend_can_compute_with_is_an_error(write, key, value):
    with pytest.raises(LoadError, match=f"model.gguf.*llama.{key} is {value}"):
        choice(write(keys={key: value}))


def with_nan(path, name):
    """In the first scale of the tensor's last row."""
    tensor = next(x for x in gguf.GGUFReader(path, "r+").tensors if x.name == f"{name}.weight")
    tensor.data.reshape(-1, tensor.data.shape[-1])[-1].view(np.uint8)[:4] = 255
    return path


@pytest.mark.parametrize(
    "name", ["token_embd", "blk.0.attn_q", "blk.1.ffn_down_exps", "blk.1.ffn_norm"]
)
def test_a_scale_that_is_not_a_number_is_an_error(write, name):
    path = with_nan(write("mixtral", width=256, types=["Q4_K", "Q8_0"]), name)
    with pytest.raises(LoadError, match=f"{name}.weight in .* not finite"):
        load(path, backend="native")


def test_a_damaged_row_of_a_table_spoils_only_the_sequence_that_reads_it(write):
    """A table that is not also the head is read row by row, and never whole."""
    path = with_nan(write(width=256, types=["Q4_K", "Q8_0"]), "token_embd")
    model = spec(path, backend="native", device="cpu")
    runner = native_gguf.load_runner(model, standalone_share(model), [path])[0].runner
    spoilt, sound = runner.forward([Chunk(0, 0, [258, 5], 1), Chunk(1, 0, [4, 5], 1)])
    assert spoilt.isnan().all() and sound.isfinite().all()


def test_the_files_tokenizer_template_and_defaults_are_the_same_on_both_backends(write):
    keys = {
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}:",
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.eot_token_id": 0,
        "tokenizer.ggml.suppress_tokens": list(range(128, 259)),
        "general.sampling.top_k": 1,
        "general.sampling.penalty_repeat": 1.5,
    }
    path, seen = write(keys=keys), []
    for backend in ("native", "llama_cpp"):
        model = load(path, backend=backend).model
        with closing(model.engine), LLM(str(path), backend=backend, device="cpu") as llm:
            reply, tokenizer = llm.generate("Hi", max_tokens=16), model.tokenizer
            ids = tokenizer.encode("Grüße</s>", add_bos=True)
            stated = tokenizer.eos_ids, tokenizer.chat_template, tokenizer.template_tokens
            seen.append((*stated, ids, reply.text))
    assert seen[0] == seen[1]
    assert seen[0][:2] == ({0, 2}, keys["tokenizer.chat_template"])
    assert reply.text and reply.text.isascii()
