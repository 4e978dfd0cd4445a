"""Tokenises texts in batches, and reads a long one only as far as its limit.

Safe to call from several threads.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence

from tokenizers import Encoding, Tokenizer

from deployments.errors import InvalidRequest, LoadError

# Cutting text inside a word changes that word's tokens, so this many more are read and dropped.
_SPARE_TOKENS = 128
_CHARS_PER_TOKEN = 6  # a first guess, which is doubled for as long as it falls short
_SLICE_CHARS = 32_768  # tokenised in one call, before other requests get the thread


def bare_copy(tokenizer: Tokenizer, controls_as_text: bool = False) -> Tokenizer:
    """A copy that neither pads nor truncates."""
    bare = copy.deepcopy(tokenizer)
    bare.no_padding()
    bare.no_truncation()
    bare.encode_special_tokens = controls_as_text
    return bare


def slices(sizes_chars: Iterable[int], limit: int) -> Iterator[slice]:
    """Split inputs of these sizes, read up to `limit` tokens each, into calls of bounded work."""
    start = end = chars = 0
    for end, size in enumerate(sizes_chars, 1):
        chars += min(size, _first_guess_chars(limit)) + _CHARS_PER_TOKEN  # an empty one is not free
        if chars >= _SLICE_CHARS:
            yield slice(start, end)
            start, chars = end, 0
    if start < end:
        yield slice(start, end)


def read_texts(
    encode_batch: Callable[..., list[Encoding]],
    texts: Sequence[str],
    limit: int,
    field: str,
    from_end: bool = False,
) -> list[Encoding]:
    """Each text's encoding: all of it, or a part whose `limit` first or last tokens are right.

    A tokenizer's batch methods let go of the GIL, and its `encode` does not.
    """
    encodings: dict[int, Encoding] = {}
    unread, chars = list(range(len(texts))), _first_guess_chars(limit)
    while unread:
        parts = [texts[at][-chars:] if from_end else texts[at][:chars] for at in unread]
        try:
            "".join(parts).encode()
        except UnicodeEncodeError:
            raise InvalidRequest(f"{field} holds half of a surrogate pair", field) from None
        encodings.update(zip(unread, encode_batch(parts, add_special_tokens=False), strict=True))
        wanted = limit + _SPARE_TOKENS
        unread = [at for at in unread if len(texts[at]) > chars and len(encodings[at]) < wanted]
        chars *= 2
    return list(encodings.values())


def _first_guess_chars(limit: int) -> int:
    return (limit + _SPARE_TOKENS) * _CHARS_PER_TOKEN


class TextEncoder:
    """For a pair, which has a template's markup and users' texts. Those yield no control token."""

    def __init__(self, tokenizer: Tokenizer, unk_id: int | None, markers: Iterable[str]) -> None:
        """`markers` are a template's own tokens, which count as controls even if not special."""
        self._markup = bare_copy(tokenizer)
        self._plain = bare_copy(tokenizer, controls_as_text=True)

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
        return self.encode_all([text], limit, field)[0]

    def encode_all(
        self, texts: Sequence[str], limit: int, field: str
    ) -> list[tuple[list[int], bool]]:
        results = []
        for encoding in read_texts(self._plain.encode_batch_fast, texts, limit, field):
            ids = encoding.ids
            if not self._spellings.keys().isdisjoint(ids):
                ids = [piece for token in ids for piece in self._spellings.get(token, (token,))]
            results.append((ids[:limit], len(ids) > limit))
        return results

    def clip(self, text: str, limit: int, field: str) -> str:
        """The start of a user's text that makes `limit` tokens."""
        [encoding] = read_texts(self._plain.encode_batch, [text], limit, field)
        for position, (token, (start, _)) in enumerate(
            zip(encoding.ids, encoding.offsets, strict=True)
        ):
            limit -= len(self._spellings.get(token, (token,))) - 1
            if position >= limit:
                return text[:start]
        return text
