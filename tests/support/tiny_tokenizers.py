"""Small tokenizers of each published style, trained on the licence text."""

import io
import json
from functools import cache
from pathlib import Path

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

CORPUS = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines()
VOCAB_SIZE = 512
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}{{ eos_token }}{% endfor %}"


def save_byte_level(folder, style="qwen2"):
    """A tokenizer like that of `qwen2`, `llama3` or `gpt2`, a few tokens short of VOCAB_SIZE."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=style == "llama3"))
    digits = r"|\p{N}{1,3}|" if style == "llama3" else r"|\p{N}|"
    words = pre.Split(Regex(PRETOKENIZE_REGEX.replace(r"|\p{N}|", digits)), "isolated")
    to_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=style == "gpt2")
    tokenizer.pre_tokenizer = to_bytes if style == "gpt2" else pre.Sequence([words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if style == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    if style == "llama3":
        bos = [("<|im_start|>", 1)]
        tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", None, bos)
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 8,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|python_tag|>"],
        initial_alphabet=pre.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([*CORPUS, *["1234 2345"] * 50], trainer)
    tokenizer.add_tokens(["<tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    _save_config(folder, "TokenizersBackend", bos_token="<|im_start|>", eos_token="<|im_end|>")


def save_llama2(folder):
    """A SentencePiece model with Llama 2's settings, and no tokenizer.json."""
    model = train_sentencepiece(
        byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False
    )
    (folder / "tokenizer.model").write_bytes(model)
    _save_config(folder, "LlamaTokenizer", add_bos_token=True, legacy=True)


@cache
def train_sentencepiece(**settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*(line.strip() for line in CORPUS), '{"n": 1234567890}']),
        model_writer=model,
        **{"vocab_size": VOCAB_SIZE, "model_type": "bpe", "character_coverage": 1} | settings,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def _save_config(folder, tokenizer_class, **settings):
    config = {"tokenizer_class": tokenizer_class, "chat_template": TEMPLATE, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
