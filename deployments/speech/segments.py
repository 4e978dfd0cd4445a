"""Turns the model's reading of a window into timed segments, and says what it has left unread.

The sound checks the model: times close in on it, and text where there is none is dropped.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from deployments.media.pauses import FRAMES_PER_S
from deployments.protocol.speech import Segment, Word
from deployments.speech.search import Span
from deployments.speech.whisper import Reading

_LIKELY = 0.5
_SURE_LOGPROB = -0.5
_DRIFT_FRAMES = FRAMES_PER_S  # how far the model's times may be from the sound
_SOFT_FRAMES = 10  # a word's start or end may be too soft to count as sound
_UNREAD_FRAMES = FRAMES_PER_S  # of sound after the last segment, to be worth another pass


@dataclass(frozen=True)
class Heard:
    segments: list[Segment]
    unread_from: int | None = None  # the frame from which the window needs another pass


def hear(reading: Reading, sound: np.ndarray, start_s: float, is_rest: bool) -> Heard:
    """`sound` has the window's frames. `is_rest` is true of what an earlier pass left unread."""
    hypothesis = reading.hypothesis
    if reading.no_speech_probability > _LIKELY and (is_rest or _is_invented(reading)):
        return Heard([])
    spans = list(hypothesis.spans())
    if len(spans) > 1 and spans[-1].end is None and not hypothesis.has_ended:
        spans.pop()  # out of room in mid-sentence, so the next pass has it whole
    segments, first_token = [], 0
    for span in spans:
        near = sound[max(0, span.start - _DRIFT_FRAMES) : (span.end or len(sound)) + _DRIFT_FRAMES]
        if near.any() and not hypothesis.repeats(span):
            segments.append(_segment(reading, span, first_token, sound, start_s))
        first_token += len(span.tokens)
    segments = [each for each in segments if each.text.strip()]
    read_to = spans[-1].end if spans else None
    has_more = read_to is not None and sound[read_to:].sum() >= _UNREAD_FRAMES
    return Heard(segments, read_to if has_more else None)


def _is_invented(reading: Reading) -> bool:
    """The surer the model is that nobody speaks, the less doubt about the text it takes.

    OpenAI's fixed bounds, 0.6 and -1, let through the "you" and "Thank you." that it writes for a
    knock or for music. A single real word comes close to those, and stays.
    """
    logprob = reading.hypothesis.mean_logprob
    return logprob < min(_SURE_LOGPROB, 2 * (reading.no_speech_probability - 1))


def _segment(
    reading: Reading, span: Span, first_token: int, sound: np.ndarray, start_s: float
) -> Segment:
    hypothesis = reading.hypothesis
    start, end = _within_sound(span.start, span.end or len(sound), sound)
    words = [
        Word(text, _seconds(start_s, first), _seconds(start_s, last))
        for text, first, last in _words(reading, span, first_token, sound, start, end)
    ]
    return Segment(
        hypothesis.vocabulary.decode(span.tokens),
        _seconds(start_s, start),
        _seconds(start_s, end),
        tuple(span.tokens),
        words,
        hypothesis.temperature,
        hypothesis.mean_logprob,
        hypothesis.compression_ratio,
        reading.no_speech_probability,
    )


def _words(
    reading: Reading, span: Span, at: int, sound: np.ndarray, start: int, end: int
) -> Iterator[tuple[str, int, int]]:
    """Each with its frames, which lie between the segment's."""
    if reading.token_frames is None:
        return
    frames = reading.token_frames.clip(start, end).tolist()
    language = "en" if reading.window.translate else reading.language
    for text, count in reading.hypothesis.vocabulary.split_words(span.tokens, language):
        if text.strip():
            yield text.strip(), *_within_sound(frames[at], frames[at + count], sound)
        at += count


def _within_sound(start: int, end: int, sound: np.ndarray) -> tuple[int, int]:
    """Without the pauses at its ends, which the model counts to the text beside them."""
    start, end = min(start, len(sound)), min(end, len(sound))
    if not len(heard := start + np.flatnonzero(sound[start:end])):
        return start, end
    return max(start, int(heard[0]) - _SOFT_FRAMES), min(end, int(heard[-1]) + 1 + _SOFT_FRAMES)


def _seconds(start_s: float, frame: int) -> float:
    return round(start_s + frame / FRAMES_PER_S, 3)
