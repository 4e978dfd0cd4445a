"""An upload as samples on disk, cut into windows. The decoding happens in `audio_sandbox`.

The file of samples has no name, so it is private, and gone when it is closed or this process dies.
"""

import asyncio
import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from deployments.errors import InvalidRequest, TooLarge, Unavailable
from deployments.protocol.speech import SAMPLE_BYTES, SAMPLE_RATE

logger = logging.getLogger(__name__)

_SMALL_BYTES = 2 * 2**20  # such uploads never wait for larger ones
_SMALL_AT_ONCE, _LARGE_AT_ONCE = 4, 2


@dataclass(frozen=True)
class Recording:
    file: IO[bytes]
    duration_s: float
    windows: Sequence[tuple[int, int]]  # the start and end of each, in samples

    def read(self, start: int, end: int) -> bytes:
        return os.pread(self.file.fileno(), (end - start) * SAMPLE_BYTES, start * SAMPLE_BYTES)


class AudioDecoder:
    """Its sandboxes start when they are first needed, and then stay."""

    def __init__(self) -> None:
        self._idle: list[_Sandbox] = []
        self._small = asyncio.Semaphore(_SMALL_AT_ONCE)
        self._large = asyncio.Semaphore(_LARGE_AT_ONCE)

    @asynccontextmanager
    async def open(self, upload: IO[bytes], most_s: float) -> AsyncIterator[Recording]:
        """Raises InvalidRequest, or TooLarge for a recording over `most_s`."""
        with tempfile.TemporaryFile() as samples:
            async with self._small if upload.seek(0, 2) <= _SMALL_BYTES else self._large:
                answer = await self._ask(upload, samples, most_s)
            if cause := answer.get("refusal"):
                kind = TooLarge if answer["is_large"] else InvalidRequest
                raise kind(cause, "file", answer["code"])
            if cause := answer.get("disk_error"):
                raise Unavailable(f"the server cannot store the recording: {cause}")
            yield Recording(samples, answer["samples"] / SAMPLE_RATE, answer["windows"])

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _ask(self, upload: IO[bytes], samples: IO[bytes], most_s: float) -> Any:
        while self._idle and self._idle[-1].process.poll() is not None:
            self._idle.pop().close()
        sandbox = self._idle.pop() if self._idle else _Sandbox()
        try:
            answer = await sandbox.ask(upload, samples, most_s)
        except BaseException:  # a hang-up too
            sandbox.close()
            raise
        self._idle.append(sandbox)
        return answer


class _Sandbox:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        # Ray may have put this package on the path of its worker only.
        paths = filter(None, (str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")))
        threads = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), "1")
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "deployments.media.audio_sandbox"],
                stdin=theirs.fileno(),
                env=os.environ | threads | {"PYTHONPATH": os.pathsep.join(paths)},
            )

    async def ask(self, upload: IO[bytes], samples: IO[bytes], most_s: float) -> Any:
        fds = upload.fileno(), samples.fileno()
        upload.flush()
        socket.send_fds(self._socket, [str(most_s).encode()], fds)
        line = b""
        while not line.endswith(b"\n"):
            if not (more := await asyncio.get_running_loop().sock_recv(self._socket, 2**16)):
                logger.warning("The audio decoder ended on an upload")
                raise InvalidRequest(
                    "is damaged: the decoder gave up on it", "file", "invalid_audio"
                )
            line += more
        return json.loads(line)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._socket.close()
