"""Chooses each window's next token, by Whisper's rules for timestamps, and notices loops."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from deployments.media.pauses import FRAMES_PER_S
from deployments.speech.vocabulary import Vocabulary

_LATEST_FIRST_TIMESTAMP = FRAMES_PER_S
_MOST_COMPRESSION = 2.4  # text that compresses better repeats itself
_MOST_CHARS_PER_S = 25  # of repeated text: people do repeat themselves, but no faster than this
_CHECK_EVERY_TOKENS = 16


@dataclass(frozen=True)
class Span:
    """The text tokens between two timestamps, which count in frames."""

    start: int
    end: int | None  # None if the text stops before its closing timestamp
    tokens: Sequence[int]


@dataclass
class Hypothesis:
    """One attempt at a window's text."""

    vocabulary: Vocabulary
    frames: int  # of the window's audio
    room: int  # for tokens
    temperature: float
    has_timestamps: bool
    tokens: list[int] = field(default_factory=list)
    logprob: float = 0
    has_ended: bool = False  # by its own choice
    is_looping: bool = False

    @property
    def is_done(self) -> bool:
        return self.has_ended or self.is_looping or len(self.tokens) >= self.room

    @property
    def mean_logprob(self) -> float:
        return self.logprob / (len(self.tokens) + 1)

    @property
    def compression_ratio(self) -> float:
        return _compression_ratio(self.vocabulary.decode(self.tokens).encode())

    def add(self, token: int, logprob: float) -> None:
        self.logprob += logprob
        if token == self.vocabulary.end:
            self.has_ended = True
        else:
            self.tokens.append(token)
        if self.is_done or not len(self.tokens) % _CHECK_EVERY_TOKENS:
            spans = (Span(0, None, self.tokens), *self.spans())
            self.is_looping = any(map(self.repeats, spans))

    def spans(self) -> Iterator[Span]:
        first, start, text = self.vocabulary.first_timestamp, 0, []
        for token in self.tokens:
            if token < first:
                text.append(token)
                continue
            if text:
                yield Span(start, token - first, text)
            start, text = token - first, []
        if text:
            yield Span(start, None, text)

    def repeats(self, span: Span) -> bool:
        text = self.vocabulary.decode(span.tokens).encode()
        seconds = (min(span.end or self.frames, self.frames) - span.start) / FRAMES_PER_S
        is_endless = span.end is None and not self.has_ended and len(self.tokens) >= self.room
        is_hurried = len(text.decode()) > _MOST_CHARS_PER_S * seconds
        return (is_hurried or is_endless) and _compression_ratio(text) > _MOST_COMPRESSION

    def allowed(self) -> tuple[int, int, int]:
        """The lowest token that may come next, and the range of the timestamps that may."""
        first, end, tokens = self.vocabulary.first_timestamp, self.vocabulary.end, self.tokens
        if not self.has_timestamps:
            return 0, 0, 0
        if not tokens:
            return first, first, first + _LATEST_FIRST_TIMESTAMP + 1
        latest = next(token for token in reversed(tokens) if token >= first)
        if tokens[-1] < first:
            return 0, latest + 1, 2 * first
        is_opening = len(tokens) == 1 or tokens[-2] >= first
        return (0, 0, 0) if is_opening else (end, latest, 2 * first)


def choose(logits: Tensor, hypotheses: Sequence[Hypothesis], suppressed: Tensor) -> None:
    """Adds a token to each. `suppressed` is added to the logits, which are overwritten."""
    first = hypotheses[0].vocabulary.first_timestamp
    logits = logits.float().add_(suppressed)
    for row, hypothesis in zip(logits, hypotheses, strict=True):
        lowest, earliest, end = hypothesis.allowed()
        for banned in (slice(lowest), slice(first, earliest), slice(max(first, end), None)):
            row[banned] = -math.inf
    # A time is spread over many tokens. If together they beat the best of the text, one is next.
    text, times = logits[:, :first], logits[:, first:]
    is_time = times.logsumexp(1) > text.amax(1)
    for row in is_time.nonzero().flatten().tolist():
        text[row] = -math.inf
    logprobs = logits.log_softmax(1)
    for row, hypothesis in zip(logits, hypotheses, strict=True):
        if hypothesis.temperature:  # the Gumbel trick, seeded so that a request repeats its text
            seed = hash((hypothesis.temperature, hypothesis.frames, len(hypothesis.tokens)))
            generator = torch.Generator(row.device).manual_seed(seed % 2**63)
            noise = torch.empty_like(row).exponential_(generator=generator).clamp_(min=1e-20)
            row -= hypothesis.temperature * noise.log_()
    tokens = logits.argmax(1, keepdim=True)
    chosen = zip(tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist(), strict=True)
    for hypothesis, (token, logprob) in zip(hypotheses, chosen, strict=True):
        hypothesis.add(token, logprob)


def _compression_ratio(text: bytes) -> float:
    return len(text) / len(zlib.compress(text))
