"""Speech with its text, for the transcription benchmark. It is made on first use, and cached.

Made-up sentences are spoken by Piper's en_US-ljspeech-medium voice, which was trained on the
LJ Speech data set of Keith Ito and Linda Johnson.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from random import Random

import av
import numpy as np
from huggingface_hub import hf_hub_download

from deployments.files.artifacts import cached_on_machine
from serve_app.bench import prompts
from tests.support.speech import RATE, noise, silence

CLIP_S, CLIPS = 20, 30
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@dataclass(frozen=True)
class Speech:
    samples: np.ndarray
    text: str

    @property
    def duration_s(self) -> float:
        return len(self.samples) / RATE


def clips() -> list[Speech]:
    """Ten minutes in all. Each has as many sentences as fit, over a faint hiss."""
    folder = cached_on_machine("benchmark", ["speech", _VOICE, CLIP_S, CLIPS], _synthesise)
    texts = json.loads((folder / "texts.json").read_text())
    return [Speech(*each) for each in zip(np.load(folder / "clips.npy"), texts, strict=True)]


def joined(parts: list[Speech]) -> Speech:
    return Speech(np.concatenate([p.samples for p in parts]), " ".join(p.text for p in parts))


def _synthesise(folder: Path) -> None:
    from piper import PiperVoice

    hf_hub_download("rhasspy/piper-voices", f"{_VOICE}.json")
    voice, rng = PiperVoice.load(hf_hub_download("rhasspy/piper-voices", _VOICE)), Random(0)

    def speak(text: str) -> np.ndarray:
        wave = np.concatenate([each.audio_float_array for each in voice.synthesize(text)])
        frame = av.AudioFrame.from_ndarray(0.5 * wave[None], "flt", "mono")
        frame.sample_rate = voice.config.sample_rate
        resampler = av.AudioResampler("flt", "mono", RATE)
        parts = (*resampler.resample(frame), *resampler.resample(None))
        return np.concatenate([*(each.to_ndarray()[0] for each in parts), silence(0.3)])

    waves, texts, words = [], [], []
    wave = silence(0.2)
    while len(waves) < CLIPS:
        spoken = speak(text := prompts.sentence(rng))
        if len(wave) + len(spoken) > CLIP_S * RATE:
            padded = np.pad(wave, (0, CLIP_S * RATE - len(wave)))
            waves.append(padded + noise(CLIP_S, 0.001, len(waves)))
            texts.append(" ".join(words))
            wave, words = silence(0.2), []
        wave, words = np.concatenate([wave, spoken]), [*words, text]
    np.save(folder / "clips.npy", np.stack(waves))
    (folder / "texts.json").write_text(json.dumps(texts))
