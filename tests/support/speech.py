"""Recorded speech, files as people save it, and the word error rate.

The clips are sentences of Jane Austen's Sense and Sensibility, read by a LibriVox volunteer and in
the public domain. They and their transcripts are from the test data of CMU PocketSphinx.
"""

import io
import re
from functools import cache
from pathlib import Path

import av
import numpy as np

WHISPER = "openai/whisper-tiny"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RATE = 16_000

SENTENCES = (
    "and mister john dashwood had then leisure to consider how much there might be prudently in "
    "his power to do for them",
    "he was not an ill disposed young man",
    "unless to be rather cold hearted and rather selfish is to be ill disposed",
    "had he married a more a amiable woman he might have been made still more respectable than he "
    "was",
    "he might even have been made amiable himself",
)
CLIPS = [Path(__file__).with_name("spoken") / f"{index}.ogg" for index in range(len(SENTENCES))]
SPOKEN, SPOKEN_WORDS = CLIPS[1], "young man"


@cache
def clip(index):
    """float32 samples at RATE."""
    resampler = av.AudioResampler("flt", "mono", RATE)
    with av.open(CLIPS[index]) as container:
        frames = [*container.decode(audio=0), None]
    return np.concatenate([out.to_ndarray()[0] for f in frames for out in resampler.resample(f)])


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def noise(seconds, level, seed=0):
    return np.random.default_rng(seed).normal(0, level, round(seconds * RATE)).astype(np.float32)


def pcm(samples):
    return (samples * 32768).round().clip(-32768, 32767).astype("<i2")


class _Pipe(io.BytesIO):
    def seekable(self):
        return False


def saved(samples, format="wav", codec="pcm_s16le", rate=RATE, layout="mono", live=False, add=None):
    """A file's bytes. `samples` is mono, or [channels, samples] in the layout.

    A `live` file is written as a browser records, with no going back to its header. `add` gets
    the container first, for another stream, and returns that one's packets.
    """
    file = _Pipe() if live else io.BytesIO()
    options = {"movflags": "frag_keyframe+empty_moov"} if live and format == "mp4" else {}
    with av.open(file, "w", format, container_options=options) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        container.mux(add(container) if add else [])
        for start in range(0, samples.shape[-1], 10 * RATE):
            part = np.atleast_2d(samples)[:, start : start + 10 * RATE]
            packed = np.ascontiguousarray(part.T, np.float32).reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(packed, "flt", layout if len(part) > 1 else "mono")
            frame.sample_rate, frame.pts = RATE, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def words_of(text):
    return re.findall(r"[a-z0-9']+", text.lower().replace("mr.", "mister"))


def word_errors(reference, found):
    """Substitutions, insertions and deletions, for each word of the reference."""
    expected, heard = words_of(reference), np.array(words_of(found), object)
    costs = steps = np.arange(len(heard) + 1)
    for word in expected:
        best = np.minimum(costs + 1, np.r_[costs[0] + 1, costs[:-1] + (heard != word)])
        costs = np.minimum.accumulate(best - steps) + steps
    return costs[-1] / len(expected)
