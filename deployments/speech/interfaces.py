"""What the transcription deployment needs from a backend."""

from collections.abc import Callable, Iterable
from typing import Protocol

from deployments.protocol.messages import Activity
from deployments.protocol.model_info import TranscriptionInfo
from deployments.protocol.speech import TranscribeRequest, Transcript


class Transcriber(Protocol):
    info: TranscriptionInfo
    held: Callable[[], Iterable[object]]  # the weights that sleep moves

    async def transcribe(self, request: TranscribeRequest) -> Transcript:
        """One window. Cancelling drops it, unless it is running."""

    def activity(self) -> Activity: ...

    def hold_background(self, is_held: bool) -> None: ...

    def check_health(self) -> None:
        """Raise if the transcriber is dead or stalled."""

    def close(self) -> None: ...
