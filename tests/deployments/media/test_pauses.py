"""Windows cover all speech, end in pauses, and leave out what is steady."""

from itertools import pairwise

import numpy as np
import pytest

from deployments.media.pauses import cut_windows
from tests.support.speech import RATE, clip, noise, pcm, silence


def windows_of(samples):
    data = pcm(samples)
    return list(cut_windows(lambda start, count: data[start : start + count], len(data)))


def test_what_is_steady_has_no_window():
    time_s = np.arange(70 * RATE) / RATE
    hum = 0.2 * np.sin(2 * np.pi * 50 * time_s) + 0.1 * np.sin(2 * np.pi * 440 * time_s)
    rumble = np.convolve(noise(70, 0.3), np.ones(40) / 40, "same")
    for samples in (silence(70), silence(0.001), noise(70, 3e-5), noise(70, 0.3), hum, rumble):
        assert windows_of(samples) == []


@pytest.mark.parametrize("seed", range(6))
def test_all_speech_is_in_a_window_and_no_word_is_cut(seed):
    rng, parts = np.random.default_rng(seed), []
    for _ in range(20):
        gain = rng.choice([1, 1, 0.1, 0.01]) if seed % 2 else 1
        parts += [silence(rng.choice([0, 0.3, 1, 5, 40])), gain * clip(rng.integers(5))]
    speech = np.concatenate(parts)
    windows = windows_of(speech + noise(len(speech) / RATE, 3e-5 if seed % 2 else 0.02))
    assert all(0 < end - start <= 30 * RATE for start, end in windows)
    assert all(a[1] <= b[0] for a, b in pairwise(windows))
    inside = np.zeros(len(speech), bool)
    for start, end in windows:
        inside[start:end] = True
    is_loud = np.concatenate([np.abs(part) > 0.3 * np.abs(part).max(initial=0) for part in parts])
    assert inside[is_loud].all()
    assert not any(is_loud[end - 400 : end + 400].any() for _, end in windows)


def test_sound_without_a_pause_is_cut_without_loss_or_a_scrap_at_its_end():
    samples = noise(61, 0.1) * (1.1 + np.sin(np.arange(61 * RATE) / RATE * 20))
    windows = windows_of(samples)
    assert [start for start, _ in windows] + [len(samples)] == [0] + [end for _, end in windows]
    assert min(end - start for start, end in windows) >= 3 * RATE
