"""A Tokenizer made of a GGUF file's own vocabulary, special tokens and chat templates."""

import ctypes
import json
import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise

import llama_cpp

from deployments.backends.llama.model import LlamaModel
from deployments.backends.llama.vocabulary import EOS_IDS_KEY, NFC_KEY
from deployments.errors import LoadError
from deployments.tokenization.pieces import PieceTokenizer

_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_TEMPLATE_KEY = "tokenizer.chat_template"
_NAMED_TOKENS = {
    "bos_token": "tokenizer.ggml.bos_token_id",
    "eos_token": "tokenizer.ggml.eos_token_id",
    "unk_token": "tokenizer.ggml.unknown_token_id",
    "pad_token": "tokenizer.ggml.padding_token_id",
}
# llama.cpp splits words by hand for these. For the rest it uses std::regex, which recurses once
# for each character of a word, so that one long word in a prompt would kill the process.
_HAND_WRITTEN_SPLITTERS = ("gpt-2", "smollm", "qwen2", "qwen35", "llama-bpe", "smaug-bpe", "lfm2")
_RUN_CHARS = 2048
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{_RUN_CHARS},}}|(?<!\s)\s{{{_RUN_CHARS},}}")


class LlamaTokenizer(PieceTokenizer):
    def __init__(self, model: LlamaModel) -> None:
        self._model = model  # keeps the vocabulary alive
        vocab, metadata, ids = model.vocab, model.metadata, range(model.vocab_size)
        self._composes = metadata.get(NFC_KEY) == "true"
        self._recurses = (
            llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_BPE
            and metadata.get("tokenizer.ggml.pre") not in _HAND_WRITTEN_SPLITTERS
        )
        bos = llama_cpp.llama_vocab_bos(vocab)
        self._bos = [bos] if llama_cpp.llama_vocab_get_add_bos(vocab) and bos in ids else []

        kinds = [llama_cpp.llama_vocab_get_attr(vocab, token) for token in ids]
        super().__init__(
            _read_pieces(model),
            [token for token in ids if kinds[token] & _CONTROL],
            [token for token in ids if kinds[token] & llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED],
        )
        # Without the model's own list, llama.cpp adds tokens whose text looks like an ending.
        self.eos_ids = frozenset(
            json.loads(metadata.get(EOS_IDS_KEY, "[]"))
            or (token for token in ids if llama_cpp.llama_vocab_is_eog(vocab, token))
        )
        self.template_tokens = {
            name: self.piece(int(metadata[key])).decode(errors="replace")
            for name, key in _NAMED_TOKENS.items()
            if key in metadata
        }
        templates = {
            key.removeprefix(_TEMPLATE_KEY).lstrip(".") or "default": template
            for key, template in metadata.items()
            if f"{key}.".startswith(f"{_TEMPLATE_KEY}.")
        }
        self.chat_template = templates if set(templates) - {"default"} else templates.get("default")

    def encode(self, text: str, *, add_bos: bool = False, controls: bool = True) -> list[int]:
        text = unicodedata.normalize("NFC", text) if self._composes else text
        ids = list(self._bos) if add_bos else []
        for start, end in pairwise([0, *self._cuts(text), len(text)]):
            ids += self._tokenize(text[start:end].encode(), controls)
        return ids

    def _cuts(self, text: str) -> Iterator[int]:
        """Where to break up words that are long enough to overflow llama.cpp's stack."""
        for run in _LONG_RUN.finditer(text) if self._recurses else ():
            for at in range(run.start() + _RUN_CHARS, run.end(), _RUN_CHARS):
                across = (
                    text.find(name, at - len(name) + 1, at + len(name) - 1)
                    for name in self.control_tokens
                )
                yield next((start for start in across if start >= 0), at)

    def _tokenize(self, data: bytes, controls: bool) -> list[int]:
        vocab, count = self._model.vocab, -(len(data) + 8)
        while count < 0:  # a negative count is the room that is needed
            ids = (llama_cpp.llama_token * -count)()
            count = llama_cpp.llama_tokenize(vocab, data, len(data), ids, len(ids), False, controls)
        return ids[:count]


def _read_pieces(model: LlamaModel) -> list[bytes]:
    kind = llama_cpp.llama_vocab_type(model.vocab)
    if kind == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
        raise LoadError(f"{model.path} has no vocabulary")
    pieces, buffer = [], ctypes.create_string_buffer(64)
    for token in range(model.vocab_size):
        while (
            size := llama_cpp.llama_token_to_piece(model.vocab, token, buffer, len(buffer), 0, True)
        ) < 0:
            buffer = ctypes.create_string_buffer(-size)
        pieces.append(buffer.raw[:size])
    # llama.cpp would abort on the first character that such a vocabulary cannot spell.
    in_utf8 = {bytes([byte]) for byte in range(0xF5) if byte not in (0xC0, 0xC1)}
    if kind == llama_cpp.LLAMA_VOCAB_TYPE_SPM and not in_utf8.issubset(pieces):
        raise LoadError(f"the SentencePiece vocabulary of {model.path} lacks the byte tokens")
    return pieces
