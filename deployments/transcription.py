"""The transcription deployment: a window of a recording in, its timed text out."""

import time
from dataclasses import replace

from deployments.errors import InvalidRequest, LoadError
from deployments.protocol.model_info import TranscriptionInfo
from deployments.protocol.specs import TranscriptionSpec
from deployments.protocol.speech import TranscribeRequest, Transcript
from deployments.replica import Replica
from deployments.speech.interfaces import Transcriber


class Transcription(Replica[TranscriptionSpec, Transcriber, TranscriptionInfo]):
    async def start(self, model: Transcriber, spec: TranscriptionSpec) -> Transcriber:
        self.info = model.info
        try:
            await model.transcribe(TranscribeRequest(language=spec.language))
        except InvalidRequest as error:
            raise LoadError(f"`language` in its config: {error}") from None
        return model

    async def transcribe(self, request: TranscribeRequest) -> Transcript:
        started_s = time.monotonic()
        request = replace(request, language=request.language or self.spec.language)
        async with self.awake() as transcriber:
            transcript = await transcriber.transcribe(request)
        self.record_latency(started_s)
        return transcript
