"""Lays out a text or a pair for a classifier, token for token as its tokenizer does.

So control tokens in a text count, as they do in transformers. An input that does not fit is
refused, unless the request says which end to cut.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import Any, Self

from tokenizers import Encoding

from deployments.errors import InvalidRequest, LoadError
from deployments.protocol.messages import ClassifyRequest
from deployments.scoring.inputs import EncodedText
from deployments.scoring.text import bare_copy, read_texts, slices


@dataclass(frozen=True)
class _Frame:
    """What the tokenizer puts around and between texts, such as `[CLS] a [SEP] b [SEP]`."""

    gaps: Sequence[list[int]]  # one more than there are texts
    first_segment_extra: int | None = None  # its tokens besides the first text's, if there are two

    @classmethod
    def read(cls, example: Encoding) -> Self:
        gaps: list[list[int]] = [[]]
        owned = zip(example.sequence_ids, example.ids, strict=True)
        for owner, run in groupby(owned, key=lambda each: each[0]):
            if owner is None:
                gaps[-1] = [token for _, token in run]
            else:
                gaps.append([])
        if 1 not in example.type_ids:
            return cls(gaps)
        return cls(gaps, example.type_ids.index(1) - example.sequence_ids.count(0))


class LabelFormat:
    def __init__(self, tokenizer: Any, max_length: int, vocab_size: int) -> None:
        """`tokenizer` is one from transformers. `max_length` is the model's limit in tokens."""
        self.max_length, self._vocab_size = max_length, vocab_size
        self._usual_cut: str = tokenizer.truncation_side
        self._tokenizer = bare_copy(tokenizer.backend_tokenizer, tokenizer.split_special_tokens)
        single, pair = self._tokenizer.encode("a"), self._tokenizer.encode("a", "a")
        self._frames = {1: _Frame.read(single), 2: _Frame.read(pair)}
        self._has_segments = "token_type_ids" in tokenizer.model_input_names and any(pair.type_ids)
        if self._has_segments and (any(single.type_ids) or max(pair.type_ids) > 1):
            raise LoadError(
                "tokenizer.json has other segments (`type_id`) than one for each text, which "
                "Fleetserve cannot apply. Use another model"
            )

    def encoders(self, request: ClassifyRequest) -> Iterator[Callable[[], list[EncodedText]]]:
        """Functions that each tokenise the next slice of the inputs."""
        limit = min(self.max_length, request.max_tokens or self.max_length)
        sizes = (sum(map(len, _texts_of(each))) or len(each) for each in request.inputs)
        for part in slices(sizes, limit):
            yield partial(self._encode, request, range(part.start, part.stop), limit)

    def encode(self, request: ClassifyRequest) -> list[EncodedText]:
        return [row for encode in self.encoders(request) for row in encode()]

    def _encode(self, request: ClassifyRequest, indexes: range, limit: int) -> list[EncodedText]:
        cuts_left = (self._usual_cut if request.truncate == "auto" else request.truncate) == "left"
        texts = [text for at in indexes for text in _texts_of(request.inputs[at])]
        encodings = read_texts(self._tokenizer.encode_batch_fast, texts, limit, "input", cuts_left)
        unread, rows = (each.ids for each in encodings), []
        for at in indexes:
            given = request.inputs[at]
            if is_ids := isinstance(given, list):
                parts = [self._checked(given)]
            else:
                parts = list(islice(unread, len(_texts_of(given))))
            frame = self._frames[len(parts)]
            if is_ids or not request.add_special_tokens:
                frame = _Frame([[]] * len(frame.gaps), 0 if len(parts) == 2 else None)
            row = self._row(frame, parts, limit, cuts_left)
            if row.truncated and not request.truncate:
                message = f"text {at} is over the limit of {limit} tokens. Split it, or ask for "
                raise InvalidRequest(f"{message}truncation", "input", "context_length_exceeded")
            if not row.ids:
                raise InvalidRequest(f"text {at} has no tokens", "input")
            rows.append(row)
        return rows

    def _row(
        self, frame: _Frame, parts: list[list[int]], limit: int, cuts_left: bool
    ) -> EncodedText:
        room, lengths = limit - sum(map(len, frame.gaps)), [len(part) for part in parts]
        if room < len(parts):
            message = f"a limit of {limit} tokens leaves no room for the text"
            raise InvalidRequest(message, "input", "context_length_exceeded")
        kept, ids = _longest_first(lengths, room), list(frame.gaps[0])
        for part, count, gap in zip(parts, kept, frame.gaps[1:], strict=True):
            ids += (part[len(part) - count :] if cuts_left else part[:count]) + gap
        extra = frame.first_segment_extra
        start = len(ids) if extra is None else extra + kept[0]
        return EncodedText(ids, start if self._has_segments else None, truncated=kept != lengths)

    def _checked(self, ids: list[int]) -> list[int]:
        if outside := [token for token in ids if not 0 <= token < self._vocab_size]:
            message = f"token id {outside[0]} is outside the vocabulary of {self._vocab_size}"
            raise InvalidRequest(message, "input")
        return ids


def _texts_of(given: str | tuple[str, str] | list[int]) -> Sequence[str]:
    return [given] if isinstance(given, str) else given if isinstance(given, tuple) else ()


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """How many tokens of each text are kept. The longer of two gives way first."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]
