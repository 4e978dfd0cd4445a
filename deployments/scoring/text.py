"""Tokenises the two kinds of text in a pair: a template's markup, and what a user wrote.

A user's text never yields a control token, and a long one is read only as far as its limit.
Safe to call from several threads.
"""

import copy
from collections.abc import Iterable

from tokenizers import Encoding, Tokenizer

from deployments.errors import InvalidRequest, LoadError

# Cutting text inside a word changes that word's tokens, so this many more are read and dropped.
_SPARE_TOKENS = 128
_CHARS_PER_TOKEN = 6  # a first guess, which is doubled for as long as it falls short


class TextEncoder:
    def __init__(self, tokenizer: Tokenizer, unk_id: int | None, markers: Iterable[str]) -> None:
        """`markers` are a template's own tokens, which count as controls even if not special."""
        self._markup = copy.deepcopy(tokenizer)
        self._markup.no_padding()
        self._markup.no_truncation()
        self._markup.encode_special_tokens = False
        self._plain = copy.deepcopy(self._markup)
        self._plain.encode_special_tokens = True

        added = tokenizer.get_added_tokens_decoder()
        controls = {i: token.content for i, token in added.items() if token.special and i != unk_id}
        controls |= {i: text for text in markers if (i := tokenizer.token_to_id(text)) is not None}
        # A SentencePiece vocabulary has its controls as ordinary pieces too, and would find them.
        self._spellings = {
            control: [
                piece.id
                for character in text
                for piece in tokenizer.model.tokenize(character)
                if piece.id not in controls
            ]
            for control, text in controls.items()
        }

    def markup(self, text: str) -> list[int]:
        """Template text, in which control tokens are meant."""
        return list(self._markup.encode(text, add_special_tokens=False).ids)

    def example_pair(self) -> Encoding:
        """Two short texts, with whatever the tokenizer puts around and between them."""
        return self._markup.encode("a", "a")

    def token_id(self, text: str) -> int:
        ids = self.markup(text)
        if len(ids) != 1:
            raise LoadError(f"the reranker's tokenizer has no single token for '{text}'")
        return ids[0]

    def encode(self, text: str, limit: int, field: str) -> tuple[list[int], bool]:
        """The first `limit` tokens of a user's text, and whether it has more."""
        ids = self._read(text, limit, field).ids
        if not self._spellings.keys().isdisjoint(ids):
            ids = [piece for token in ids for piece in self._spellings.get(token, (token,))]
        return ids[:limit], len(ids) > limit

    def clip(self, text: str, limit: int, field: str) -> str:
        """The start of a user's text that makes `limit` tokens."""
        encoding = self._read(text, limit, field)
        for position, (token, (start, _)) in enumerate(
            zip(encoding.ids, encoding.offsets, strict=True)
        ):
            limit -= len(self._spellings.get(token, (token,))) - 1
            if position >= limit:
                return text[:start]
        return text

    def _read(self, text: str, limit: int, field: str) -> Encoding:
        wanted = limit + _SPARE_TOKENS
        chars = wanted * _CHARS_PER_TOKEN
        while True:
            start = text[:chars]
            try:
                start.encode()
            except UnicodeEncodeError:
                raise InvalidRequest(f"{field} holds half of a surrogate pair", field) from None
            # Unlike `encode`, this lets go of the GIL.
            [encoding] = self._plain.encode_batch([start], add_special_tokens=False)
            if chars >= len(text) or len(encoding) >= wanted:
                return encoding
            chars *= 2
