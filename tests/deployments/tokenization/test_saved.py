"""A tokenizer's second load comes from the cache, and behaves as the first."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from deployments.tokenization.hf import HfTokenizer
from tests.support.models import SMOL, fetch
from tests.support.tiny_tokenizers import save_byte_level, save_llama2

TEXTS = ["", " Hello,  world 1234\n", "é🙂<|im_end|> a</s><s>b<tool_call>"]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def save_smol(folder):
    for file in fetch(SMOL).glob("*.json"):
        shutil.copyfile(file, folder / file.name)


def behaviour(tokenizer):
    modes = [{"add_bos": bos, "controls": on} for bos in (True, False) for on in (True, False)]
    encoded = [tokenizer.encode(text, **mode) for text in TEXTS for mode in modes]
    public = {name: value for name, value in vars(tokenizer).items() if name[0] != "_"}
    return public, encoded, [tokenizer.decode(ids) for ids in encoded]


@pytest.mark.parametrize("save", [lambda to: save_byte_level(to, "llama3"), save_llama2, save_smol])
def test_the_second_load_needs_no_transformers(tmp_path, monkeypatch, save):
    save(tmp_path)
    first = HfTokenizer.load(tmp_path)
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", None)
    assert behaviour(HfTokenizer.load(tmp_path)) == behaviour(first)


def test_an_edited_tokenizer_is_loaded_anew(tmp_path):
    save_byte_level(tmp_path)
    HfTokenizer.load(tmp_path)
    config = json.loads((file := tmp_path / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(config | {"chat_template": "edited"}))
    assert HfTokenizer.load(tmp_path).chat_template == "edited"


def test_a_cache_that_cannot_be_written_is_no_obstacle(tmp_path, monkeypatch):
    save_byte_level(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "tokenizer.json"))
    assert HfTokenizer.load(tmp_path).decode(HfTokenizer.load(tmp_path).encode("Hi")) == "Hi"
