"""OpenLLM and nanoGPT checkpoints in each form, against a naive forward pass."""

import argparse
import json
import math
from contextlib import closing

import pytest
import torch
from safetensors.torch import save_file
from sentencepiece import SentencePieceProcessor

from deployments.backends.native import generate as native
from deployments.engine.interfaces import Chunk, Job
from deployments.errors import InvalidRequest, LoadError
from deployments.protocol.messages import Sampling, merge
from deployments.protocol.specs import GptSpec
from deployments.sizing.model_shape import read_shape
from deployments.sizing.shares import standalone_share
from deployments.tokenization.sentence_piece import SentencePieceTokenizer
from tests.support.models import GPT2, cpu_share, hub_tokenizer
from tests.support.tiny_tokenizers import VOCAB_SIZE, train_sentencepiece

LAYERS, HEADS, WIDTH, CONTEXT = 2, 4, 32, 64
SIZES = {"n_layer": LAYERS, "n_head": HEADS, "n_embd": WIDTH, "block_size": CONTEXT}
# `bias` is wrong on purpose, as one of OpenLLM's exporters writes it.
CONFIG = SIZES | {"vocab_size": VOCAB_SIZE, "dropout": 0.1, "bias": False, "model_name": "tiny"}
SPECIAL_IDS = {"pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3}
SHARE = cpu_share("native", max_context=CONTEXT)
PROMPT = "You may reproduce and distribute copies of the Work"


def random_state(vocab_size=VOCAB_SIZE, linear_bias=True, norm_bias=True):
    torch.manual_seed(0)
    state = {
        "wte.weight": torch.randn(vocab_size, WIDTH),
        "wpe.weight": torch.randn(CONTEXT, WIDTH),
    }
    linears = {
        "attn.c_attn": (3, 1),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (4, 1),
        "mlp.c_proj": (1, 4),
    }
    for layer in range(LAYERS):
        state[f"h.{layer}.attn.bias"] = torch.ones(1, 1, CONTEXT, CONTEXT).tril()
        for name, (rows, columns) in linears.items():
            state[f"h.{layer}.{name}.weight"] = torch.randn(rows * WIDTH, columns * WIDTH) / 4
            if linear_bias:
                state[f"h.{layer}.{name}.bias"] = torch.randn(rows * WIDTH) / 4
    for name in ["ln_f", *(f"h.{layer}.ln_{n}" for layer in range(LAYERS) for n in (1, 2))]:
        state[f"{name}.weight"] = 1 + torch.randn(WIDTH) / 4
        if norm_bias:
            state[f"{name}.bias"] = torch.randn(WIDTH) / 4
    state = {f"transformer.{name}": tensor for name, tensor in state.items()}
    return state | {"lm_head.weight": state["transformer.wte.weight"]}


def naive_logits(state, ids):
    """The definition, in float64, a head at a time and with no cache."""
    state = {name.removeprefix("transformer."): tensor.double() for name, tensor in state.items()}

    def linear(x, name):
        return x @ state[f"{name}.weight"].T + state.get(f"{name}.bias", 0)

    def norm(x, name):
        x = (x - x.mean(1, keepdim=True)) / (x.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
        return x * state[f"{name}.weight"] + state.get(f"{name}.bias", 0)

    future = torch.full((len(ids), len(ids)), -math.inf).triu(1)
    x = state["wte.weight"][ids] + state["wpe.weight"][: len(ids)]
    for h in (f"h.{layer}" for layer in range(LAYERS)):
        parts = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").chunk(3, 1)
        heads = [
            (q @ k.T / math.sqrt(WIDTH / HEADS) + future).softmax(1) @ v
            for q, k, v in zip(*(part.chunk(HEADS, 1) for part in parts), strict=True)
        ]
        x = x + linear(torch.cat(heads, 1), f"{h}.attn.c_proj")
        inner = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        x = x + linear(inner * (1 + torch.erf(inner / math.sqrt(2))) / 2, f"{h}.mlp.c_proj")
    return linear(norm(x, "ln_f"), "lm_head").float()


def save_openllm(folder, state, file="pytorch_model.bin", config=CONFIG):
    if file == "model.safetensors":
        save_file({k: v for k, v in state.items() if k != "lm_head.weight"}, folder / file)
    elif file.endswith(".pt"):
        wrapped = {"model_state_dict": state, "config": CONFIG, "best_loss": math.inf, "step": 9}
        torch.save(wrapped, folder / file)
    else:
        torch.save(state, folder / file)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text('{"eos_token_id": 1}')
    (folder / "tokenizer.model").write_bytes(train_sentencepiece(**SPECIAL_IDS))


def save_nanogpt(folder, state, prefix=""):
    saved = {
        "model": {prefix + name: tensor for name, tensor in state.items()},
        "model_args": SIZES | {"vocab_size": len(state["lm_head.weight"]), "dropout": 0.0},
        "optimizer": {"state": {0: {"exp_avg": torch.zeros(3)}}},
        "best_val_loss": torch.tensor(3.1),
        "config": {"n_layer": 12, "dataset": "openwebtext"},  # the script's defaults
    }
    torch.save(saved, folder / "ckpt.pt")


def check_against_naive(source, state, ids):
    """Plans and loads the checkpoint as a replica would. Returns its tokenizer."""
    spec = GptSpec(source=str(source))
    share = standalone_share(spec, "cpu")
    assert (share.backend, share.max_context) == ("native", CONTEXT)
    served, tokenizer, info = native.load_parts(spec, share)
    assert tokenizer.encode(PROMPT, add_bos=True) == ids
    prefill = served.runner.forward([Chunk(0, 0, ids[:-1], len(ids) - 1)])
    decode = served.runner.forward([Chunk(0, len(ids) - 1, ids[-1:], 1)])
    expected = naive_logits(state, ids)
    torch.testing.assert_close(torch.cat([prefill, decode]), expected, atol=1e-4, rtol=0)
    how = {"batches": True, "kernels": "cpu", "execution": served.execution.info()["execution"]}
    assert info == SIZES | how | {"parameters": read_shape(spec).parameters}
    return tokenizer


@pytest.mark.parametrize(
    ("file", "config", "linear_bias"),
    [
        ("pytorch_model.bin", CONFIG, True),
        ("pytorch_model.bin", CONFIG | {"model_type": "gpt2"}, False),
        ("pytorch_model.bin", {"model_config": CONFIG, "best_loss": math.inf}, True),
        ("model.safetensors", CONFIG, True),
        ("best_model.pt", CONFIG, True),
        ("best_model.pt", None, True),
        ("model.pt", {"model_config": CONFIG, "training_info": {"loss": math.inf}}, True),
        ("checkpoint_step_9.pt", None, True),
    ],
)
def test_openllm(tmp_path, file, config, linear_bias):
    state = random_state(linear_bias=linear_bias)
    save_openllm(tmp_path, state, file, config)
    ids = SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(PROMPT)
    source = tmp_path / file if "step" in file else tmp_path
    assert check_against_naive(source, state, ids).eos_ids == {3}


@pytest.mark.parametrize(
    ("prefix", "vocab_size", "bias"), [("", 50257, True), ("_orig_mod.", 50304, False)]
)
def test_nanogpt(tmp_path, prefix, vocab_size, bias):
    state = random_state(vocab_size, bias, bias)
    save_nanogpt(tmp_path, state, prefix)
    tokenizer = check_against_naive(tmp_path, state, hub_tokenizer(GPT2).encode(PROMPT))
    assert tokenizer.eos_ids == {50256}
    assert tokenizer.decode([50300]) == ""


def test_the_head_alone_stands_for_a_tied_pair(tmp_path):
    state = random_state()
    save_openllm(tmp_path, {name: tensor for name, tensor in state.items() if "wte" not in name})
    served, _, _ = native.load_parts(GptSpec(source=str(tmp_path)), SHARE)
    logits = served.runner.forward([Chunk(0, 0, [5, 6, 7], 3)])
    torch.testing.assert_close(logits, naive_logits(state, [5, 6, 7]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("quantization", "most_error"), [("int8", 0.04), ("int4", 0.4)])
def test_quantisation_is_applied(tmp_path, quantization, most_error):
    state, ids = random_state(), list(range(5, 25))
    save_openllm(tmp_path, state)
    served, _, info = native.load_parts(
        GptSpec(source=str(tmp_path), quantization=quantization), SHARE
    )
    expected = naive_logits(state, ids)
    error = (
        served.runner.forward([Chunk(0, 0, ids, len(ids))]) - expected
    ).norm() / expected.norm()
    assert most_error / 10 < error < most_error
    assert info["parameters"] == read_shape(GptSpec(source=str(tmp_path))).parameters


def refusal(folder):
    with pytest.raises(LoadError) as caught:
        native.load_parts(GptSpec(source=str(folder)), SHARE)
    return str(caught.value)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.model", "pytorch_model.bin"])
@pytest.mark.parametrize("kept_bytes", [0, 50])
def test_a_damaged_file_is_named(tmp_path, file, kept_bytes):
    save_openllm(tmp_path, random_state())
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:kept_bytes])
    assert file in refusal(tmp_path)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.model"])
def test_a_missing_file_is_named(tmp_path, file):
    save_openllm(tmp_path, random_state())
    (tmp_path / file).unlink()
    assert file in refusal(tmp_path)


@pytest.mark.parametrize("file", ["pytorch_model.bin", "model.pt"])
@pytest.mark.parametrize("key", ["n_layer", "n_embd", "n_head", "block_size", "vocab_size"])
def test_a_config_of_another_model_is_named(tmp_path, file, key):
    save_openllm(tmp_path, random_state(), file, CONFIG | {key: 7})
    assert all(word in refusal(tmp_path) for word in ("config.json", key))


@pytest.mark.parametrize("vocab_size", [VOCAB_SIZE - 1, 2 * VOCAB_SIZE])
def test_a_tokenizer_of_another_model_is_named(tmp_path, vocab_size):
    save_openllm(tmp_path, random_state(vocab_size), config=SIZES)
    assert "tokenizer.model does not belong" in refusal(tmp_path)


def test_a_character_level_nanogpt_is_refused(tmp_path):
    save_nanogpt(tmp_path, random_state(65))
    assert all(word in refusal(tmp_path) for word in (GPT2, "ckpt.pt", "65"))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("h.1.mlp.c_fc.weight", None),
        ("h.1.ln_2.bias", None),
        ("wpe.weight", None),
        ("h.1.attn.c_proj.weight", torch.zeros(3, 3)),
        ("h.0.attn.lora_a", torch.zeros(3)),
    ],
)
def test_a_missing_or_foreign_tensor_is_named(tmp_path, name, tensor):
    state = random_state() | {f"transformer.{name}": tensor}
    save_openllm(tmp_path, {k: v for k, v in state.items() if v is not None})
    assert all(word in refusal(tmp_path) for word in ("pytorch_model.bin", name))


def test_a_pickled_object_is_never_loaded(tmp_path):
    saved = {"model_state_dict": random_state(), "config": argparse.Namespace(**CONFIG)}
    torch.save(saved, tmp_path / "model.pt")
    assert "model.pt holds argparse.Namespace" in refusal(tmp_path)


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_sentencepiece_text_and_control_tokens(tmp_path, byte_fallback):
    path = tmp_path / "tokenizer.model"
    path.write_bytes(train_sentencepiece(**SPECIAL_IDS, byte_fallback=byte_fallback))
    tokenizer = SentencePieceTokenizer(path)
    text = PROMPT + " é🙂" * byte_fallback
    assert tokenizer.decode([2, *tokenizer.encode(text), 3]) == text
    assert tokenizer.encode("the</s>") == [*tokenizer.encode("the"), 3]
    assert 3 not in tokenizer.encode("the</s>", controls=False)


async def test_openllm_streams_text_and_follows_a_grammar(tmp_path):
    save_openllm(tmp_path, random_state())
    loaded = native.load(GptSpec(source=str(tmp_path)), SHARE)
    original = SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    ids = original.encode(PROMPT)

    async def reply(**settings):
        job = Job(ids, 30, Sampling(seed=0), loaded.tokenizer.eos_ids, **settings)
        return merge([delta async for delta in loaded.engine.generate(job)])

    schema = {
        "type": "object",
        "properties": {"n": {"enum": [12, 345]}},
        "required": ["n"],
        "additionalProperties": False,
        "x-guidance": {"whitespace_flexible": False},
    }
    with closing(loaded.engine):
        free = await reply()
        assert PROMPT + free.text == original.decode(ids + list(free.token_ids))
        structured = await reply(grammar=f"start: %json {json.dumps(schema)}")
        assert json.loads(structured.text) in ({"n": 12}, {"n": 345})
        with pytest.raises(InvalidRequest, match="cannot be constrained"):
            await reply(grammar='start: "the 🙂"')  # the vocabulary cannot spell it
