"""The plain data of transcription. A recording crosses processes one window at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

SAMPLE_RATE = 16_000
SAMPLE_BYTES = 2
WINDOW_S = 30
ENCODER_POSITIONS = 1500  # that Whisper makes of a window


def batch_windows(max_concurrency: int) -> int:
    """Half of a replica's places, so that the next batch is waiting when one ends."""
    return max(1, max_concurrency // 2)


def billed_s(duration_s: float) -> int:
    """Rounded up, but not for the few samples that a codec adds."""
    return max(1, math.ceil(round(duration_s, 1)))


@dataclass(frozen=True)
class TranscribeRequest:
    samples: bytes = b""  # mono int16, of a window at most. Without any, the options are checked
    start_s: float = 0  # in its recording
    recording_windows: int = 1
    translate: bool = False  # into English
    language: str | None = None  # a code or an English name. None detects it
    prompt: str = ""
    temperature: float = 0
    word_times: bool = False
    deadline: float | None = None  # seconds since the epoch
    client: str = ""
    background: bool = False


@dataclass(frozen=True)
class Word:
    text: str
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Segment:
    text: str  # with the space before it, in a language that has them
    start_s: float
    end_s: float
    tokens: Sequence[int] = ()
    words: Sequence[Word] = ()
    # Of the pass that wrote it.
    temperature: float = 0
    mean_logprob: float = 0
    compression_ratio: float = 0
    no_speech_probability: float = 0


@dataclass(frozen=True)
class Transcript:
    """Of one window. Times count from the start of the recording."""

    segments: Sequence[Segment]
    language: str | None  # its English name. None if it was neither given nor heard
    is_language_sure: bool = True
    duration_s: float = 0  # of the whole recording; the ingress fills it in

    @property
    def tokens(self) -> int:
        return sum(len(segment.tokens) for segment in self.segments)
