"""GGUF files on the C executor give the logits of llama.cpp, or of transformers."""

import gguf
import pytest
import torch

from deployments import LLM
from deployments.backends.llama.convert import cached_conversion
from deployments.backends.llama.generate import open_model
from deployments.backends.native.gguf import load_runner
from deployments.engine.interfaces import Chunk
from deployments.files.sources import Source
from deployments.models.description import Attention
from deployments.sizing.model_shape import read_shape
from tests.deployments.backends.llama.test_generate import Converted
from tests.support.gguf_architectures import layouts
from tests.support.gguf_files import converted, save_model, write_all, write_random, writer_like
from tests.support.kernels import needs_kernels
from tests.support.models import (
    SMOL,
    cpu_share,
    hub_tokenizer,
    plain_greedy,
    plain_logits,
    plain_model,
)
from tests.support.planning import spec
from tests.support.runner_suite import KV_TOKENS, SLOTS, random_tokens

pytestmark = needs_kernels

SIZES = {"max_context": KV_TOKENS, "kv_tokens": KV_TOKENS, "max_concurrency": SLOTS, "threads": 1}
Q4_K_M = ("Q6_K", "Q4_K", "Q4_K", "Q5_K", "Q8_0")
OTHER_TYPES = ("Q4_0", "Q4_1", "F16", "Q5_0", "Q5_1", "IQ4_NL", "BF16", "IQ4_XS")
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def ours(*parts, dtype="float32"):
    return load_runner(spec(parts[0]), cpu_share("native", dtype=dtype, **SIZES), parts)[0].runner


def theirs(*parts):
    return open_model(parts, cpu_share("llama_cpp", **SIZES))[1]


def logits_in_chunks(runner):
    text, cuts = random_tokens(0, 60), ((0, 20), (20, 21), (21, 59), (59, 60))
    return torch.cat([runner.forward([Chunk(0, a, text[a:b], b - a)]) for a, b in cuts])


def errors(found, expected):
    return (found - expected).norm(dim=1) / expected.norm(dim=1)


def expanded(path):
    """The same weights, in a file of float32."""
    reader = gguf.GGUFReader(path)
    writer = writer_like(reader, wide := path.with_name("f32.gguf"))
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    write_all(writer)
    return wide


class TestLlama(Converted):
    @pytest.fixture(scope="class")
    @classmethod
    def saved(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("llama")
        return save_model(folder), ours(converted(folder))


@pytest.mark.parametrize("name", layouts())
def test_each_architecture_gives_the_logits_of_llama_cpp(tmp_path, name):
    path = write_random(tmp_path / "model.gguf", name)
    has_gelu = name.startswith(("gemma", "gpt2"))  # which llama.cpp looks up in float16
    error = errors(logits_in_chunks(ours(path)), logits_in_chunks(theirs(path))).max()
    assert error < (5e-3 if has_gelu else 1e-4)


@pytest.mark.parametrize(
    ("name", "types"),
    [
        ("llama", Q4_K_M),
        ("phi3", OTHER_TYPES),
        ("gemma2", Q4_K_M),
        ("qwen35", Q4_K_M),
        ("qwen3moe", Q4_K_M),
        ("gpt-oss", ("Q8_0", "MXFP4", "MXFP4")),
    ],
)
def test_mixed_types_are_as_near_to_their_weights_as_on_llama_cpp(tmp_path, name, types):
    path = write_random(tmp_path / "model.gguf", name, width=256, types=types)
    exact = logits_in_chunks(theirs(expanded(path)))
    own, usual = (logits_in_chunks(each) for each in (ours(path, dtype="float16"), theirs(path)))
    # The median, since rounding may send a token to another expert.
    assert errors(own, exact).median() < min(0.1, 1.2 * errors(usual, exact).median())


@pytest.mark.parametrize("has_bare_first_part", [False, True])
def test_a_split_file_gives_the_logits_of_the_whole(tmp_path, has_bare_first_part):
    whole = write_random(tmp_path / "whole.gguf", "mixtral")
    (folder := tmp_path / "split").mkdir()
    options = {"split_max_tensors": 8, "small_first_shard": has_bare_first_part}
    write_random(folder / "model.gguf", "mixtral", **options)
    assert len(parts := sorted(folder.iterdir())) > 2
    assert logits_in_chunks(ours(*parts)).equal(logits_in_chunks(ours(whole)))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": LLAMA_3}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    ],
)
def test_a_conversion_gives_the_logits_of_transformers(tmp_path, family, settings):
    expected = plain_logits(save_model(tmp_path, family, **settings), random_tokens(0, 60))
    found = logits_in_chunks(ours(converted(tmp_path)))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_gemma_27b_scales_its_scores_by_its_width(tmp_path, name, layers):
    keys = {"block_count": layers, "attention.key_length": 32, "attention.value_length": 32}
    layer = layouts()[name].layers[0] | {"attn_q": (128, 64), "attn_output": (64, 128)}
    layer |= {"attn_k": (64, 64), "attn_v": (64, 64)}
    layer |= {role: (32,) for role in ("attn_q_norm", "attn_k_norm") if role in layer}
    shapes = {f"blk.{i}.{role}": shape for i in range(layers) for role, shape in layer.items()}
    path = write_random(tmp_path / "model.gguf", name, keys=keys, shapes=shapes)
    assert {each.scale for each in read_shape(spec(path)).description.bodies(Attention)} == {0.25}


def test_gpt_oss_does_not_round_the_ends_of_its_yarn_ramp(tmp_path):
    """Published files do not say so. llama.cpp rounds them, and transformers does not."""

    def rotary(truncates):
        keys = {"rope.scaling.yarn_truncate": truncates}
        path = write_random(tmp_path / f"{truncates}.gguf", "gpt-oss", keys=keys)
        return read_shape(spec(path)).description.bodies(Attention)[0].rotary

    assert rotary(None) == rotary(False) != rotary(True)


@pytest.mark.slow
def test_smollm2_gives_the_greedy_text_of_transformers():
    path, tokenizer = cached_conversion(Source(repo_id=SMOL), "q8_0"), hub_tokenizer(SMOL)
    prompt, model = "Name the three largest cities of France.", plain_model(SMOL)
    for weight in model.parameters():
        if weight.ndim == 2:  # becomes what Q8_0 holds
            kind = gguf.GGMLQuantizationType.Q8_0
            stored = gguf.quantize(weight.detach().numpy(), kind)
            weight.data = torch.from_numpy(gguf.dequantize(stored, kind))
    chat = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    expected = tokenizer.decode(plain_greedy(model, ids, 12))
    with LLM(str(path), backend="native") as llm:
        assert llm.generate(prompt, max_tokens=12, temperature=0).text == expected
