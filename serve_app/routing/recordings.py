"""Sends a recording to a model's replicas window by window, and charges its seconds.

The samples stay on this node's disk, and only the windows in flight are in memory. Each is a call
of its own, so a long recording spreads over the replicas, and outlives the loss of one.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from typing import IO

from deployments.errors import DeadlineExceeded
from deployments.media.recording import AudioDecoder, Recording
from deployments.protocol.speech import SAMPLE_RATE, TranscribeRequest, Transcript, billed_s
from serve_app.routing.clients import Client
from serve_app.telemetry.request_metrics import Timing

Send = Callable[[TranscribeRequest], Awaitable[Transcript]]

_DECODER = AudioDecoder()


async def transcribe_upload(
    upload: IO[bytes],
    request: TranscribeRequest,
    most_s: float,
    send: Send,
    width: Callable[[], int],
    client: Client,
    timing: Timing,
) -> AsyncGenerator[Transcript, None]:
    """`width` is how many windows may be in flight now. There is at least one transcript."""
    client.check_audio_room(1)
    async with AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(request.deadline and request.deadline - time.time()):
                recording = await stack.enter_async_context(_DECODER.open(upload, most_s))
        except TimeoutError:
            raise DeadlineExceeded("the deadline passed while the file was decoded") from None
        total_s, charged_s = billed_s(recording.duration_s), 0
        client.check_audio_room(total_s)
        parts = await stack.enter_async_context(aclosing(_windows(recording, request, send, width)))
        client.audio_s.reserved += total_s
        try:
            async for end_s, part in parts:
                seconds = (total_s if end_s is None else int(end_s)) - charged_s
                charged_s += seconds
                client.audio_s.reserved -= seconds
                client.audio_s.charge(seconds)
                timing.transcribed(seconds, part.tokens)
                yield replace(part, duration_s=recording.duration_s)
        finally:
            client.audio_s.reserved -= total_s - charged_s


async def _windows(
    recording: Recording, request: TranscribeRequest, send: Send, width: Callable[[], int]
) -> AsyncGenerator[tuple[float | None, Transcript], None]:
    """Each in order, with its end, which is None for the last.

    They go one at a time until the model is sure of the language, which then holds for the rest.
    """
    unsent = deque(recording.windows or [(0, 0)])  # the model still checks the options of silence
    request = replace(request, recording_windows=len(unsent))
    flying: deque[tuple[int, asyncio.Future[Transcript]]] = deque()
    try:
        while unsent or flying:
            while unsent and len(flying) < (max(1, width()) if request.language else 1):
                start, end = unsent.popleft()
                samples = recording.read(start, end)
                window = replace(request, samples=samples, start_s=start / SAMPLE_RATE)
                flying.append((end, asyncio.ensure_future(send(window))))
            part = await flying[0][1]
            end, _ = flying.popleft()
            if part.is_language_sure:
                request = replace(request, language=request.language or part.language)
            yield end / SAMPLE_RATE if unsent or flying else None, part
    finally:
        for _, call in flying:
            call.cancel()
        await asyncio.gather(*(call for _, call in flying), return_exceptions=True)
