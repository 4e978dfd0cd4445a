"""The Transcriber: windows of all requests share the batcher in front of one Whisper."""

import math
from dataclasses import replace

import numpy as np

from deployments.engine.step_health import StepHealth
from deployments.errors import EngineFailure, InvalidRequest
from deployments.media.pauses import FRAME, FRAMES_PER_S, sound_frames
from deployments.protocol.model_info import TranscriptionInfo
from deployments.protocol.speech import Segment, TranscribeRequest, Transcript
from deployments.protocol.stopwatch import current_stopwatch
from deployments.scoring.batcher import Batched, Batcher
from deployments.scoring.schedule import BatchLimits
from deployments.speech.segments import hear
from deployments.speech.vocabulary import language_name
from deployments.speech.whisper import Reading, Whisper, Window

_MOST_WEIGHT = 4  # so a short clip overtakes the windows of a long recording, and starves none
_MOST_PASSES = 6  # over one window
_SURE = 0.5  # of a language, for the rest of the recording to be taken for it
_LEAST_PEAK = 0.1  # a quieter window is raised to this


class BatchingTranscriber(Batched[Window, Reading]):
    def __init__(
        self, whisper: Whisper, info: TranscriptionInfo, health: StepHealth, language: str | None
    ) -> None:
        """`language` is the model's own, if it was tuned for one."""
        limits = BatchLimits(_MOST_WEIGHT * info.batch_size, info.batch_size, None)
        super().__init__(Batcher(whisper, limits, health))
        self.info, self.held = info, whisper.held
        self._vocabulary, self._most_prompt_tokens = whisper.vocabulary, whisper.most_prompt_tokens
        self._language = language

    async def transcribe(self, request: TranscribeRequest) -> Transcript:
        samples = np.frombuffer(request.samples, "<i2")
        window, sound = self._window(request, samples), sound_frames(samples)
        if not sound.any():  # without its surroundings, nothing in it stands out
            sound = ~sound
        segments: list[Segment] = []
        is_sure = window.language is not None
        start: int | None = 0 if len(samples) else None  # in frames
        for _ in range(_MOST_PASSES):
            if start is None:
                break
            reading = await self._read(
                request, replace(window, samples=window.samples[start * FRAME :])
            )
            heard = hear(reading, sound[start:], request.start_s + start / FRAMES_PER_S, start > 0)
            if heard.segments:
                segments += heard.segments
                is_sure |= not window.language and reading.language_probability > _SURE
                window = replace(window, language=reading.language)
            start = start + heard.unread_from if heard.unread_from else None
        return Transcript(segments, window.language and language_name(window.language), is_sure)

    def _window(self, request: TranscribeRequest, samples: np.ndarray) -> Window:
        vocabulary, language = self._vocabulary, request.language or self._language
        if request.translate and not vocabulary.is_multilingual:
            raise InvalidRequest("knows only English, so it cannot translate", "model")
        wave = samples.astype(np.float32) / 32768
        if 0 < (peak := np.abs(wave).max(initial=0)) < _LEAST_PEAK:
            wave *= _LEAST_PEAK / peak
        return Window(
            vocabulary.prompt_tokens(request.prompt, self._most_prompt_tokens),
            samples=wave,
            language=language and vocabulary.language_code(language),
            translate=request.translate,
            temperature=request.temperature,
            word_times=request.word_times,
            weight=min(request.recording_windows, _MOST_WEIGHT),
        )

    async def _read(self, request: TranscribeRequest, window: Window) -> Reading:
        encoders = [lambda: [window]]
        [(_, reading)] = await self._batcher.submit(
            encoders, request.deadline, request.client, request.background
        )
        current_stopwatch().decode_s += reading.decode_s
        if not math.isfinite(reading.hypothesis.logprob):
            raise EngineFailure(
                "the model gave a value that is not a number; its dtype may overflow"
            )
        return reading
