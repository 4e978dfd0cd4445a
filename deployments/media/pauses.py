"""Finds where a recording has sound, and cuts it at pauses into windows.

Only what is steady counts as no sound: silence, hiss or hum, however loud. Whatever rises above
its surroundings, however quietly, is kept, and the model decides whether it is speech.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from deployments.protocol.speech import SAMPLE_RATE, WINDOW_S

FRAMES_PER_S = 50
FRAME = SAMPLE_RATE // FRAMES_PER_S  # in samples

_BAND_BINS = (2, 8, 20, 40, 80)  # 100, 400, 1000, 2000 and 4000 Hz
_RISES = 10 ** (np.array([8, 6, 5, 4]) / 10)  # more than steady noise varies in so few bins
_LEAST_POWER = FRAME / 4  # for each bin: about that of rounding to 16 bits, with dither
_SMOOTHED_FRAMES = 5
_NEAR_FRAMES, _STEP_FRAMES = 4 * FRAMES_PER_S, 10
_MARGIN = 40 * FRAME  # kept around sound, for soft starts and endings
_WINDOW = WINDOW_S * SAMPLE_RATE
_EARLIEST_CUT_FRAMES = 20 * FRAMES_PER_S
_PAUSE_FRAMES = 20
_LEAST_TAIL = 3 * SAMPLE_RATE  # the model invents words for less
_PATIENCE_DB_PER_FRAME = 0.4 / FRAMES_PER_S  # a later pause leaves fewer windows


def sound_frames(samples: np.ndarray) -> np.ndarray:
    """Whether each frame of up to a window of int16 samples has sound."""
    if len(samples) < _SMOOTHED_FRAMES * FRAME:
        return np.zeros(len(samples) // FRAME, bool)
    powers = _smoothed(_band_powers(samples), _SMOOTHED_FRAMES)
    # The floor is the level that a tenth of the frames nearby are under. It moves in steps.
    near = min(_NEAR_FRAMES, len(powers))
    starts = (np.arange(0, len(powers), _STEP_FRAMES) - near // 2).clip(0, len(powers) - near)
    floors = np.partition(sliding_window_view(powers, near, axis=0)[starts], near // 10)
    floors = floors[..., near // 10].repeat(_STEP_FRAMES, axis=0)[: len(powers)]
    return (powers > np.maximum(floors, _LEAST_POWER) * _RISES).any(axis=1)


def cut_windows(read: Callable[[int, int], np.ndarray], total: int) -> Iterator[tuple[int, int]]:
    """The start and the end of each window, in samples. `read` takes a start and a count."""
    start = 0
    while start < total:
        if not (sound := sound_frames(span := read(start, _WINDOW))).any():
            start += _WINDOW - _MARGIN if start + _WINDOW < total else len(span)
            continue
        if (lead := int(sound.argmax()) * FRAME - _MARGIN) > 0:
            start += lead
            sound = sound_frames(span := read(start, _WINDOW))
        end = len(span) if start + len(span) == total else _pause(span, total - start)
        heard = np.flatnonzero(sound[: end // FRAME])
        yield start, start + min(end, (int(heard[-1]) + 1) * FRAME + _MARGIN if len(heard) else end)
        start += end


def _pause(span: np.ndarray, samples_left: int) -> int:
    """The middle of the longest and quietest stretch, late in a full window."""
    levels_db = 10 * np.log10(_band_powers(span).sum(axis=1, keepdims=True) + _LEAST_POWER)
    # The short mean finds the gap between two words, if there is no longer one.
    costs = (_smoothed(levels_db, _PAUSE_FRAMES) + _smoothed(levels_db, 3) / 2)[:, 0]
    costs -= _PATIENCE_DB_PER_FRAME * np.arange(len(costs))
    latest = min(len(costs) - _PAUSE_FRAMES // 2, (samples_left - _LEAST_TAIL) // FRAME)
    return (_EARLIEST_CUT_FRAMES + int(costs[_EARLIEST_CUT_FRAMES:latest].argmin())) * FRAME


def _band_powers(samples: np.ndarray) -> np.ndarray:
    """[frames, bands], as the mean of each band's bins."""
    frames = samples[: len(samples) // FRAME * FRAME].reshape(-1, FRAME).astype(np.float32)
    spectra = np.fft.rfft(frames * np.hanning(FRAME).astype(np.float32))[:, : _BAND_BINS[-1]]
    return np.add.reduceat(np.abs(spectra) ** 2, _BAND_BINS[:-1], axis=1) / np.diff(_BAND_BINS)


def _smoothed(values: np.ndarray, frames: int) -> np.ndarray:
    padded = np.pad(values, ((frames // 2, (frames - 1) // 2), (0, 0)), "reflect")
    return sliding_window_view(padded, frames, axis=0).mean(axis=-1)
