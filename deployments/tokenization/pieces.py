"""The part of a Tokenizer that follows from a table of each token's bytes.

llama.cpp's and SentencePiece's tokenizers build on it, and add only `encode`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

from llguidance import LLTokenizer, TokenizerWrapper

from deployments.engine.interfaces import MARKERS


class PieceTokenizer(ABC):
    eos_ids: frozenset[int]
    chat_template: str | Mapping[str, str] | None
    template_tokens: Mapping[str, str]

    def __init__(
        self, pieces: Sequence[bytes], control_ids: Collection[int], added_ids: Collection[int] = ()
    ) -> None:
        """`encode` must work by now."""
        self._pieces = pieces
        self.control_tokens: Mapping[str, int] = {
            pieces[token].decode(errors="replace"): token for token in control_ids
        }
        added = (pieces[token].decode(errors="replace") for token in added_ids)
        self.added_tokens = frozenset({*self.control_tokens, *added})
        self._hidden = frozenset(control_ids) - {self.control_tokens.get(text) for text in MARKERS}
        self._prefixes_space = self.piece(self.encode("a")[0]).startswith(b" ")

    @abstractmethod
    def encode(self, text: str, *, add_bos: bool = False, controls: bool = True) -> list[int]: ...

    def decode(self, ids: Sequence[int], shown: Collection[int] = ()) -> str:
        text = b"".join(self.piece(i) for i in ids if i not in self._hidden or i in shown)
        return (text.removeprefix(b" ") if self._prefixes_space else text).decode(errors="replace")

    def piece(self, token: int) -> bytes:
        # A model's vocabulary is often padded beyond its tokenizer's.
        return self._pieces[token] if 0 <= token < len(self._pieces) else b""

    def grammar_vocabulary(self, vocab_size: int, eos_ids: Sequence[int]) -> LLTokenizer:
        vocabulary = _GrammarVocabulary(self, vocab_size, eos_ids[0])
        return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=list(eos_ids))


class _GrammarVocabulary:
    """A tokenizer in the shape that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: PieceTokenizer, vocab_size: int, eos_id: int) -> None:
        self.eos_token_id = eos_id
        self.tokens = [tokenizer.piece(token) for token in range(vocab_size)]
        self.special_token_ids = list(tokenizer.control_tokens.values())
        self._tokenizer = tokenizer
        special = set(self.special_token_ids)
        self._ids = {piece: i for i, piece in enumerate(self.tokens) if piece and i not in special}
        self._longest = max(map(len, self._ids))

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly `text`, which the grammar forces in the middle of a reply."""
        ids = self._tokenizer.encode(text.decode(errors="replace"), controls=False)
        if b"".join(self.tokens[token] for token in ids) == text:
            return ids
        # The tokenizer has put a space in front, or normalised the text: take the longest pieces.
        ids, start = [], 0
        while start < len(text):
            ends = range(min(len(text), start + self._longest), start, -1)
            end = next((end for end in ends if text[start:end] in self._ids), None)
            if end is None:
                break  # no token spells this, and the matcher reports the dead end
            ids.append(self._ids[text[start:end]])
            start = end
        return ids
