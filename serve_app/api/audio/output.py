"""A recording's transcripts in each of OpenAI's response formats, and as its events."""

import html
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from typing import Any, Literal

from fastapi import Response

from deployments.protocol.speech import Segment, Transcript, billed_s
from serve_app.http.errors import Json
from serve_app.http.sse import data_frame

ResponseFormat = Literal["json", "text", "srt", "vtt", "verbose_json"]

# SRT has no escapes. Its players take these for the start of markup, or of a cue's times.
_SRT_LOOKALIKES = str.maketrans("<>{}", "‹›｛｝")


def whole_response(
    parts: Sequence[Transcript], form: ResponseFormat, translate: bool, has_words: bool
) -> Response:
    segments = [segment for part in parts for segment in part.segments]
    text, duration_s = "".join(each.text for each in segments).strip(), parts[-1].duration_s
    if form == "text":
        return Response(f"{text}\n" if text else "", media_type="text/plain")
    if form == "srt":
        return Response("".join(_srt_cues(segments)), media_type="text/plain")
    if form == "vtt":
        return Response("WEBVTT\n\n" + "".join(_vtt_cues(segments)), media_type="text/vtt")
    body: dict[str, Any] = {"text": text}
    if form == "verbose_json":
        language = next((part.language for part in reversed(parts) if part.language), "unknown")
        body |= {
            "task": "translate" if translate else "transcribe",
            "language": "english" if translate else language,
            "duration": round(duration_s, 3),
            "segments": [_segment(*each) for each in enumerate(segments)],
        }
    if has_words:
        words = (word for segment in segments for word in segment.words)
        body["words"] = [{"word": w.text, "start": w.start_s, "end": w.end_s} for w in words]
    return Json(body | {"usage": {"type": "duration", "seconds": billed_s(duration_s)}})


async def events(parts: AsyncGenerator[Transcript, None]) -> AsyncGenerator[str, None]:
    """A delta for each segment. They join to the text of the last event."""
    deltas: list[str] = []
    async with aclosing(parts):
        async for part in parts:
            yield ""  # the request has been accepted, even if this window has no text
            for segment in part.segments:
                deltas.append(segment.text if deltas else segment.text.lstrip())
                yield data_frame({"type": "transcript.text.delta", "delta": deltas[-1]})
    yield data_frame({"type": "transcript.text.done", "text": "".join(deltas)})
    yield "data: [DONE]\n\n"


def _segment(index: int, segment: Segment) -> dict[str, Any]:
    return {
        "id": index,
        "seek": round(100 * segment.start_s),
        "start": segment.start_s,
        "end": segment.end_s,
        "text": segment.text,
        "tokens": segment.tokens,
        "temperature": segment.temperature,
        "avg_logprob": segment.mean_logprob,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_probability,
    }


def _srt_cues(segments: Iterable[Segment]) -> Iterable[str]:
    for number, each in enumerate(segments, 1):
        text = _one_line(each.text).translate(_SRT_LOOKALIKES)
        yield f"{number}\n{_clock(each.start_s, ',')} --> {_clock(each.end_s, ',')}\n{text}\n\n"


def _vtt_cues(segments: Iterable[Segment]) -> Iterable[str]:
    for each in segments:
        text = html.escape(_one_line(each.text), quote=False)
        yield f"{_clock(each.start_s, '.')} --> {_clock(each.end_s, '.')}\n{text}\n\n"


def _one_line(text: str) -> str:
    """An empty line would end the cue."""
    return " ".join(text.split())


def _clock(time_s: float, mark: str) -> str:
    seconds, ms = divmod(round(1000 * time_s), 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{mark}{ms:03}"
