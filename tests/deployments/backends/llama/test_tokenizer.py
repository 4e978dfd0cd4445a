import json
import struct

import gguf
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from deployments.backends.llama.model import LlamaModel
from deployments.backends.llama.tokenizer import LlamaTokenizer
from tests.support.gguf_files import converted, save_model, write_random
from tests.support.models import save_tiny_chat_model
from tests.support.tiny_tokenizers import (
    CORPUS,
    TEMPLATE,
    VOCAB_SIZE,
    save_byte_level,
    save_llama2,
)

TEXTS = [
    "",
    "Hello, world! It's 12345 o'clock; THEY'LL say  1 or 2.",
    "tabs\tand\r\n\n\nnewlines   ",
    "naïve cafe\u0301, 你好, Привет, 🙂👍🏽, a\x00b",
    "AngleToEnemy=8.11, FacingToArena=-0.98.",
    "x" + "\n".join(CORPUS[:60]),
]


def open_tokenizer(path):
    return LlamaTokenizer(LlamaModel(path, "cpu"))


@pytest.fixture(scope="module", params=["smollm", "qwen2", "llama3", "gpt2", "llama2"])
def pair(request, tmp_path_factory):
    """The tokenizer of a converted file, and the one that it was converted from."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "smollm":
        save_tiny_chat_model(folder)
    else:
        save_model(folder)
        (folder / "tokenizer.json").unlink()
        if request.param == "llama2":
            save_llama2(folder)
        else:
            save_byte_level(folder, request.param)
    if request.param == "llama2":
        original = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    else:
        original = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return open_tokenizer(converted(folder)), original


@pytest.mark.parametrize("add_bos", [False, True])
def test_text_gets_the_original_ids_and_comes_back(pair, add_bos):
    ours, original = pair
    for text in TEXTS:
        ids = ours.encode(text, add_bos=add_bos)
        assert ids == original.encode(text, add_special_tokens=add_bos).ids
        assert ours.decode(ids) == original.decode(ids)


def test_control_tokens_are_read_only_when_asked(pair):
    ours, original = pair
    end = ours.template_tokens["eos_token"]
    assert ours.encode(f"a{end}b") == original.encode(f"a{end}b", add_special_tokens=False).ids
    assert ours.control_tokens[end] in ours.eos_ids
    assert ours.piece(ours.control_tokens[end]) == end.encode()
    assert ours.decode(ours.encode(f"a{end}")) == "a"
    assert ours.decode(ours.encode(f"a{end}", controls=False)) == f"a{end}"


def test_a_grammar_forces_exactly_its_text(pair):
    ours, original = pair
    size = original.get_vocab_size() + 20
    vocabulary = ours.grammar_vocabulary(size, sorted(ours.eos_ids))
    matcher, ids = LLMatcher(vocabulary, 'start: "License " /[0-9]/ " é🙂"'), []
    while not ours.eos_ids.intersection(ids):
        ids.append(next(token for token, bias in enumerate(matcher.compute_logit_bias()) if bias))
        assert matcher.consume_token(ids[-1])
    assert ours.decode(ids) == "License 0 é🙂"
    assert vocabulary.vocab_size == size


def test_templates_markers_and_every_eos_id_survive(tmp_path):
    save_model(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 7, 8, 9]}))
    ours = open_tokenizer(converted(tmp_path))
    assert ours.eos_ids == {0, 2, 7, 8, 9}
    assert ours.chat_template == TEMPLATE
    assert ours.decode(ours.encode("<|im_start|><|python_tag|><tool_call>")) == (
        "<|python_tag|><tool_call>"
    )
    ids = ours.encode("<|python_tag|><tool_call>")
    grammar = f'start: <[{ids[0]}]> <[{ids[1]}]> "a"'
    matcher = LLMatcher(ours.grammar_vocabulary(VOCAB_SIZE, [2, 0]), grammar)
    for token in [*ids, *ours.encode("a"), 0]:
        assert matcher.compute_logit_bias()[token] and matcher.consume_token(token)
    assert ours.decode([VOCAB_SIZE - 1, VOCAB_SIZE + 5]) == ""
    assert ours.decode(ours.encode("🙂")[:2]) == "\ufffd"

    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("é" * 5000)
    templates = open_tokenizer(converted(tmp_path)).chat_template
    assert templates == {"default": TEMPLATE, "tool_use": "é" * 5000}


def test_a_file_from_another_converter(tmp_path):
    ours = open_tokenizer(write_random(tmp_path / "other.gguf", "gemma2"))
    assert ours.eos_ids == {2}
    assert ours.chat_template is None
    assert ours.encode("é", add_bos=True)[0] == 1


@pytest.mark.parametrize("splitter", [b"qwen2", b"bloom"])
def test_a_very_long_word_does_not_overflow_the_stack(tmp_path, splitter):
    save_model(tmp_path)
    path = converted(tmp_path)
    key = b"tokenizer.ggml.pre" + struct.pack("<IQ", gguf.GGUFValueType.STRING, 5)
    path.write_bytes(path.read_bytes().replace(key + b"qwen2", key + splitter))
    model = LlamaModel(path, "cpu")
    assert model.metadata["tokenizer.ggml.pre"] == splitter.decode()
    ours = LlamaTokenizer(model)
    for unit in ("a", " ", "你"):
        assert ours.decode(ours.encode(unit * 100_000)) == unit * 100_000
    ids = ours.encode("abc<|im_end|>" * 1000)
    assert ids.count(ours.control_tokens["<|im_end|>"]) == 1000
    assert ours.decode(ids) == "abc" * 1000
