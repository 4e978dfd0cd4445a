"""Writes a Hugging Face tokenizer and chat template into a GGUF file.

llama.cpp does not read a tokenizer's rules from the file: the file names one of its built-in
sets. A tokenizer that matches none of those listed here is refused with a ValueError.
"""

import json
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType

EOS_IDS_KEY = "fleetserve.eos_token_ids"
"""Every EOS id, as JSON. The standard keys hold three at most."""
NFC_KEY = "tokenizer.ggml.normalizer.nfc"

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name, by the pre-tokenizer's steps and whether a known word skips the merges.
_PRE_TOKENIZERS = {
    (("gpt-2 words", "bytes"), False): "gpt-2",
    (("digits", "gpt-2 words", "bytes"), False): "smollm",
    ((_WORDS % r"\p{N}", "bytes"), False): "qwen2",
    ((_WORDS % r"\p{N}{1,3}", "bytes"), True): "llama-bpe",
    ((_WORDS % r"\p{N}{1,3}", "bytes"), False): "smaug-bpe",
}
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_PREPEND_SPACE = {"type": "Prepend", "prepend": "▁"}
_ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}

Rules = dict[str, Any]  # the content of tokenizer.json


def add_vocabulary(writer: GGUFWriter, folder: Path, config: Any) -> None:
    from transformers import AutoTokenizer  # late: it is slow to import

    if not any((folder / f).is_file() for f in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise ValueError("it has no tokenizer.json, tokenizer.model or vocab.json")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # `tokenizers` raises no narrower type
        raise ValueError(f"its tokenizer cannot be read: {error}") from error
    # The file comes first: transformers replaces its rules by those of the tokenizer's class.
    saved = folder / "tokenizer.json"
    rules = json.loads(
        saved.read_bytes() if saved.exists() else tokenizer.backend_tokenizer.to_str()
    )
    model = rules["model"]
    if model.get("type", "BPE") != "BPE" or "merges" not in model:
        raise ValueError(f"its tokenizer is of the type {model.get('type')}, not BPE")
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]

    tokens, types = _tokens(tokenizer, rules, config.vocab_size)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if model.get("byte_fallback"):
        _add_sentencepiece_rules(writer, rules, tokens, merges)
    else:
        _add_byte_level_rules(writer, rules, merges)
    _add_special_ids(writer, tokenizer, _eos_ids(tokenizer, folder, config))
    if isinstance(template := tokenizer.chat_template, dict):
        writer.add_chat_template([{"name": k, "template": v} for k, v in template.items()])
    elif template:
        writer.add_chat_template(template)


def _tokens(tokenizer: Any, rules: Rules, size: int) -> tuple[list[str], list[TokenType]]:
    """A text and a type for each row of the embedding, which may have rows to spare."""
    tokens, types = [f"[UNUSED_{index}]" for index in range(size)], [TokenType.UNUSED] * size
    has_bytes = rules["model"].get("byte_fallback")
    for text, index in rules["model"]["vocab"].items():
        if index >= size:
            raise ValueError(f"its tokenizer has more tokens than the model's {size}")
        tokens[index] = text
        types[index] = TokenType.BYTE if has_bytes and text in _BYTE_TOKENS else TokenType.NORMAL
    for index, added in tokenizer.added_tokens_decoder.items():
        if index >= size:
            continue  # such as a padding token that was added after training
        if added.lstrip or added.rstrip or added.single_word:
            raise ValueError(f"the token {added.content} has lstrip, rstrip or single_word set")
        tokens[index] = added.content
        types[index] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    if len(set(tokens)) < size:
        raise ValueError("its tokenizer gives two ids the same text")
    return tokens, types


def _add_byte_level_rules(writer: GGUFWriter, rules: Rules, merges: list[list[str]]) -> None:
    steps = tuple(name for step in _steps(rules, "pre_tokenizer") for name in _describe(step))
    name = _PRE_TOKENIZERS.get((steps, bool(rules["model"].get("ignore_merges"))))
    if name is None:
        raise ValueError(f"its pre-tokenizer is unknown: {json.dumps(rules['pre_tokenizer'])}")
    if (normalizers := _steps(rules, "normalizer")) not in ([], [{"type": "NFC"}]):
        raise ValueError(f"its normalizer is unknown: {json.dumps(normalizers)}")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_bool(NFC_KEY, bool(normalizers))


def _add_sentencepiece_rules(
    writer: GGUFWriter, rules: Rules, tokens: list[str], merges: list[list[str]]
) -> None:
    match _steps(rules, "normalizer") + _steps(rules, "pre_tokenizer"):
        case [{"type": "Metaspace", "split": False, "prepend_scheme": scheme}]:
            prefixes_space = scheme != "never"
        case steps if steps in ([_ESCAPE_SPACES], [_PREPEND_SPACE, _ESCAPE_SPACES]):
            prefixes_space = _PREPEND_SPACE in steps
        case steps:
            raise ValueError(f"its pre-tokenizer is unknown: {json.dumps(steps)}")
    if not _BYTE_TOKENS.issubset(tokens):
        raise ValueError("its SentencePiece vocabulary lacks the 256 byte tokens")
    # llama.cpp makes the token with the highest score first: that of the earliest merge.
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(prefixes_space)


def _steps(rules: Rules, stage: str) -> list[dict[str, Any]]:
    step = rules.get(stage)
    if step and step["type"] == "Sequence":
        return step.get("pretokenizers") or step.get("normalizers") or []
    return [step] if step else []


def _describe(step: dict[str, Any]) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["gpt-2 words", "bytes"] if step.get("use_regex", True) else ["bytes"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"}:
            return [regex]
    return ["unknown"]


def _eos_ids(tokenizer: Any, folder: Path, config: Any) -> list[int]:
    """Every id that ends a reply, the tokenizer's own first."""
    path = folder / "generation_config.json"
    generation = json.loads(path.read_bytes()) if path.exists() else {}
    declared: tuple[Any, ...] = (
        tokenizer.eos_token_id,
        generation.get("eos_token_id"),
        config.eos_token_id,
    )
    ids = [token for ids in declared for token in (ids if isinstance(ids, list) else [ids])]
    return [token for token in dict.fromkeys(ids) if token in range(config.vocab_size)]


def _add_special_ids(writer: GGUFWriter, tokenizer: Any, eos_ids: list[int]) -> None:
    before = tokenizer.encode("a")[: -len(tokenizer.encode("a", add_special_tokens=False))]
    writer.add_add_bos_token(tokenizer.bos_token_id in before)
    writer.add_add_eos_token(False)
    for add, token in (
        (writer.add_bos_token_id, tokenizer.bos_token_id),
        (writer.add_unk_token_id, tokenizer.unk_token_id),
        (writer.add_pad_token_id, tokenizer.pad_token_id),
    ):
        if token is not None:
            add(token)
    standard = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(standard, eos_ids, strict=False):
        add(token)
    writer.add_string(EOS_IDS_KEY, json.dumps(eos_ids))
