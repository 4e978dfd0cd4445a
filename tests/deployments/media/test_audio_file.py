"""Files as people save them decode to the same sound, and others are refused with their cause."""

import io
import os
import socket
from fractions import Fraction

import av
import numpy as np
import pytest

from deployments.errors import InvalidRequest, TooLarge
from deployments.media.audio_file import decode
from tests.support.speech import RATE, clip, noise, saved, silence


def decoded(data, most_s=100):
    return np.frombuffer(b"".join(decode(io.BytesIO(data), most_s)), "<i2") / 32768


def delay_s(found, expected):
    """Where `found` has `expected`, whose waveform it must be close to."""
    size = 2 * max(len(found), len(expected))
    products = np.fft.irfft(np.fft.rfft(found, size) * np.fft.rfft(expected, size).conj(), size)
    assert products.max() > 0.85 * np.linalg.norm(found) * np.linalg.norm(expected) > 0
    return ((products.argmax() + size // 2) % size - size // 2) / RATE


def pictures(codec, pixels, count, cover=False):
    def add(container):
        stream = container.add_stream(codec, 1, width=64, height=64, pix_fmt=pixels)
        if cover:
            stream.disposition = av.stream.Disposition.attached_pic
        frames = [av.VideoFrame(64, 64, pixels) for _ in range(count)]
        return [packet for frame in (*frames, None) for packet in stream.encode(frame)]

    return add


FILES = {
    "telephone": {"codec": "pcm_mulaw", "rate": 8000},
    "8 bits": {"codec": "pcm_u8", "rate": 11025},
    "studio": {"codec": "pcm_s24le", "rate": 192_000, "layout": "stereo"},
    "floats from a pipe": {"codec": "pcm_f32le", "live": True},
    "aiff": {"format": "aiff", "codec": "pcm_s16be", "rate": 22050},
    "7.1 flac": {"format": "flac", "codec": "flac", "rate": 96000, "layout": "7.1"},
    "7.1 planar": {"format": "ogg", "codec": "libopus", "rate": 48000, "layout": "7.1"},
    "mp3 with a cover": {"format": "mp3", "codec": "libmp3lame", "rate": 44100}
    | {"layout": "stereo", "add": pictures("mjpeg", "yuvj420p", 1, cover=True)},
    "m4a with its index last": {"format": "ipod", "codec": "aac", "rate": 44100},
    "lossless m4a": {"format": "ipod", "codec": "alac", "rate": 48000},
    "Safari": {"format": "mp4", "codec": "aac", "rate": 48000, "live": True},
    "Chrome": {"format": "webm", "codec": "libopus", "rate": 48000, "live": True},
    "bare aac": {"format": "adts", "codec": "aac", "rate": 32000},
    "video": {"format": "mp4", "codec": "aac", "add": pictures("mpeg4", "yuv420p", 6)},
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_its_sound(name):
    found = decoded(saved(clip(1), **FILES[name]))
    assert len(found) == pytest.approx(len(clip(1)), abs=0.15 * RATE)
    assert abs(delay_s(found, clip(1))) < 0.08


def test_no_channel_is_lost_in_the_mix():
    on_the_fourth = np.outer(np.arange(6) == 3, clip(1))
    for channels, layout in ((on_the_fourth, "5.1"), (np.stack([clip(1), -clip(1)]), "stereo")):
        assert delay_s(decoded(saved(channels, layout=layout)), clip(1)) == 0


def test_joined_files_of_different_rates_with_tags_between_them():
    first = saved(silence(2), "mp3", "libmp3lame", 22050)
    second = saved(clip(1), "mp3", "libmp3lame", 48000, "stereo")
    assert delay_s(decoded(first + second + b"TAG" + bytes(125)), clip(1)) == pytest.approx(2, 0.1)


def test_a_gap_in_the_frames_keeps_its_length():
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream("pcm_f32le", RATE, layout="mono")
        for start_s, samples in ((0, silence(1)), (7, clip(1))):
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate, frame.pts, frame.time_base = RATE, start_s * RATE, Fraction(1, RATE)
            container.mux(stream.encode(frame))
    assert delay_s(decoded(file.getvalue()), clip(1)) == 7


def only_video():
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        container.mux(pictures("mpeg4", "yuv420p", 2)(container))
    return file.getvalue()


def scrambled(data):
    junk = np.random.default_rng(0).bytes(len(data) // 3)
    return data[: len(junk)] + junk + data[2 * len(junk) :]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "is empty"),
        (lambda: saved(clip(1))[:44], "holds no audio|is damaged"),
        (lambda: np.random.default_rng(0).bytes(50_000), "is damaged"),
        (only_video, "has no sound track"),
        (lambda: saved(clip(0), "ipod", "aac")[:20_000], "is damaged, or is not audio"),
        (lambda: saved(clip(0), "flac", "flac")[:40_000], "is cut short: it should last 7 s"),
        (lambda: saved(clip(0), "webm", "libopus")[:20_000], "is cut short"),
        (lambda: scrambled(saved(clip(0), "ipod", "aac")), "is damaged near"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(make, cause):
    with pytest.raises(InvalidRequest, match=cause):
        decoded(make())


@pytest.mark.parametrize("live", [False, True])
def test_a_small_file_of_a_long_recording_is_refused_before_it_is_decoded(live):
    data = saved(silence(600), "flac", "flac", 8000, live=live)
    assert len(data) < 200_000
    with pytest.raises(TooLarge, match="over the limit of 100 s"):
        next(decode(io.BytesIO(data), 100))


def test_a_header_that_understates_the_duration_does_not_lift_the_limit():
    data = bytearray(saved(noise(30, 0.1), "flac", "flac"))
    data[22:26] = RATE.to_bytes(4, "big")  # its count of samples
    with pytest.raises(TooLarge):
        decoded(bytes(data), most_s=10)


def test_a_file_cannot_have_another_file_or_a_url_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret.wav").write_bytes(saved(clip(1)))
    (tmp_path / "secret.aac").write_bytes(saved(clip(1), "adts", "aac"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/secret.aac"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"
        lists = [playlist.format(url), playlist.format(tmp_path / "secret.aac")]
        for text in (*lists, "ffconcat version 1.0\nfile secret.wav\n"):
            with pytest.raises(InvalidRequest, match="is not audio"):
                decoded(text.encode())
        with pytest.raises(BlockingIOError):
            server.accept()


def test_an_mp4_whose_sound_is_in_another_file_gives_none_of_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = saved(clip(1), "mov", "pcm_s16le")
    (tmp_path / "secret.mov").write_bytes(data)
    path = b"secret.mov"
    record = bytes(10) + bytes(28) + bytes(12) + bytes(64) + bytes(16) + b"\0\1\0\1" + bytes(16)
    record += b"\0\2" + len(path).to_bytes(2, "big") + path + b"\xff\xff\0\0"
    alias = (12 + len(record)).to_bytes(4, "big") + b"alis" + bytes(4) + record
    at = data.rindex(b"dref") + 12
    edited = bytearray(data[:at] + alias + data[at + 12 :])
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        start = data.rindex(box, 0, at) - 4
        size = int.from_bytes(data[start : start + 4], "big") + len(alias) - 12
        edited[start : start + 4] = size.to_bytes(4, "big")
    (tmp_path / "reference.mov").write_bytes(edited)
    with av.open(os.fspath(tmp_path / "reference.mov"), options={"enable_drefs": "1"}) as trusting:
        assert sum(frame.samples for frame in trusting.decode(audio=0)) == len(clip(1))
    with pytest.raises(InvalidRequest):
        decoded(bytes(edited))
