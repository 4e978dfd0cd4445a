"""Decodes the sound of an untrusted file into mono int16 samples, a second at a time.

The format is read from the content. FFmpeg gets no protocol and only formats that hold their own
data, so no file can make it open another file or a URL.
"""

from collections.abc import Iterator
from typing import IO, Any

import av
import numpy as np

from deployments.errors import InvalidRequest, TooLarge
from deployments.protocol.speech import SAMPLE_RATE

_FORMATS = (
    *("wav", "w64", "aiff", "caf", "au", "flac", "wv", "mp3", "aac", "ac3", "eac3", "amr", "ogg"),
    *("mov", "matroska", "asf", "avi", "flv", "mpeg", "mpegts"),
)
_OPTIONS = {"format_whitelist": ",".join(_FORMATS), "protocol_whitelist": "none"}
_MOST_BAD_PACKETS = 16  # tags between or after MP3 frames make a few
_LEAST_GAP_S = 0.25  # between two frames' times, to count as silence that was left out
_SLACK_S = 1.0  # between a header's duration and the sound's


def decode(file: IO[bytes], most_s: float) -> Iterator[bytes]:
    """Raises InvalidRequest, or TooLarge for a recording over `most_s`."""
    if not file.seek(0, 2):
        raise _refusal("is empty")
    try:
        with _open(file) as container:
            stream = _sound_of(container)
            # A header may have no duration, or a guess from the first frames' bit rate.
            if not 0 < (container.duration or 0) / av.time_base <= most_s:
                _check_packets(container, stream, most_s)
        with _open(file) as container:
            yield from _decode(container, _sound_of(container), most_s)
    except av.FFmpegError as error:
        raise _refusal(f"is damaged: {error.strerror}") from None
    except (OSError, ValueError, OverflowError):  # of a seek or a size that its headers ask for
        raise _refusal("is damaged: its headers make no sense") from None


def _open(file: IO[bytes]) -> Any:
    file.seek(0)
    try:
        return av.open(file, "r", container_options=_OPTIONS, metadata_errors="ignore")
    except av.FFmpegError:
        raise _refusal(
            "is damaged, or is not audio. Send flac, m4a, mp3, mp4, ogg, wav or webm"
        ) from None


def _sound_of(container: Any) -> Any:
    streams = [each for each in container.streams.audio if each.codec_context]
    if not streams:
        raise _refusal("has no sound track that can be decoded")
    return max(streams, key=lambda each: bool(each.disposition & av.stream.Disposition.default))


def _check_packets(container: Any, stream: Any, most_s: float) -> None:
    """Far quicker than decoding them."""
    most, total = most_s / stream.time_base + _SLACK_S / stream.time_base, 0
    for packet in container.demux(stream):
        if (total := total + (packet.duration or 0)) > most:
            raise _too_long(most_s)


def _decode(container: Any, stream: Any, most_s: float) -> Iterator[bytes]:
    mixer, position_s = _Mixer(), 0.0
    origin_s = (container.start_time or 0) / av.time_base
    for frame in _frames(container, stream):
        gap_s = (frame.time or 0) - origin_s - position_s
        gap_s = gap_s if gap_s > _LEAST_GAP_S else 0
        position_s += gap_s + frame.samples / frame.sample_rate
        if position_s > most_s:
            raise _too_long(most_s)
        if gap_s:
            yield from mixer.flush()
            for start in range(0, count := round(gap_s * SAMPLE_RATE), SAMPLE_RATE):
                yield np.zeros(min(SAMPLE_RATE, count - start), "<i2").tobytes()
        yield from mixer.add(frame)
    yield from mixer.flush()
    if not position_s:
        raise _refusal("holds no audio")
    if (stated_s := _exact_duration_s(container, stream)) > position_s + _SLACK_S:
        raise _refusal(f"is cut short: it should last {stated_s:.0f} s, and has {position_s:.0f} s")


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    bad_packets = 0
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.FFmpegError:
            if (bad_packets := bad_packets + 1) > _MOST_BAD_PACKETS:
                near_s = float((packet.pts or 0) * stream.time_base)
                raise _refusal(f"is damaged near {near_s:.0f} s") from None


def _exact_duration_s(container: Any, stream: Any) -> float:
    """0 for the formats whose headers may guess."""
    name = container.format.name.partition(",")[0]
    if name in ("mov", "flac"):
        return float((stream.duration or 0) * stream.time_base)
    if name == "matroska" and len(container.streams) == 1:  # which states its end
        return ((container.duration or 0) - (container.start_time or 0)) / av.time_base
    return 0


class _Mixer:
    """Resamples frames, whose rate and channels may change, and mixes their channels."""

    def __init__(self) -> None:
        self._resampler: Any = None
        self._form: object = None

    def add(self, frame: Any) -> Iterator[bytes]:
        if (form := (frame.format.name, frame.layout.name, frame.sample_rate)) != self._form:
            yield from self.flush()
            self._resampler = av.AudioResampler("flt", rate=SAMPLE_RATE, frame_size=SAMPLE_RATE)
            self._form = form
        frame.pts = None
        yield from map(_mono, self._resampler.resample(frame))

    def flush(self) -> Iterator[bytes]:
        if self._resampler:
            yield from map(_mono, self._resampler.resample(None))
        self._resampler = self._form = None


def _mono(frame: Any) -> bytes:
    """FFmpeg's own mix would drop the channel that it takes for a subwoofer's."""
    channels = np.nan_to_num(frame.to_ndarray().reshape(frame.samples, -1)).clip(-1, 1).T.copy()
    mix, powers = channels.mean(axis=0), np.square(channels).sum(axis=1)
    if np.square(mix).sum() < 0.1 * powers.mean() / len(channels):  # one is wired in reverse
        mix = channels[powers.argmax()]
    return (mix * 32768).round().clip(max=32767).astype("<i2").tobytes()


def _refusal(cause: str) -> InvalidRequest:
    return InvalidRequest(cause, "file", "invalid_audio")


def _too_long(most_s: float) -> TooLarge:
    return TooLarge(f"is over the limit of {most_s:g} s. Split it", "file", "audio_too_long")
