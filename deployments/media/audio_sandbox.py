"""Decodes uploads where a crash, a loop or a huge allocation of FFmpeg's harms nothing.

Run as a module, with a Unix socket as its input. Each message is the longest duration in seconds,
with two open files: the upload, and one for its samples. The answer is a line of JSON, with the
windows or a refusal. It ends when the socket closes.
"""

import json
import os
import resource
import signal
import socket
import sys
from pathlib import Path
from typing import IO, Any

import numpy as np

from deployments.errors import InvalidRequest, TooLarge
from deployments.media.audio_file import decode
from deployments.media.pauses import cut_windows
from deployments.protocol.speech import SAMPLE_BYTES

_MEMORY_BYTES = 2**30  # of address space, beyond the interpreter's
_LEAST_SPEED = 20  # seconds of audio in a second; a busy machine decodes ten times as many
_SPARE_S = 60


def _answer(upload: IO[bytes], samples: IO[bytes], most_s: float) -> dict[str, Any]:
    def read(start: int, count: int) -> np.ndarray:
        data = os.pread(samples.fileno(), count * SAMPLE_BYTES, start * SAMPLE_BYTES)
        return np.frombuffer(data, "<i2")

    try:
        samples.writelines(decode(upload, most_s))
    except InvalidRequest as error:
        return {"refusal": str(error), "code": error.code, "is_large": isinstance(error, TooLarge)}
    except OSError as error:
        return {"disk_error": error.strerror}
    total = samples.tell() // SAMPLE_BYTES
    return {"samples": total, "windows": list(cut_windows(read, total))}


def _limit_resources() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS does not apply it
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        most_bytes = pages * resource.getpagesize() + _MEMORY_BYTES
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        if soft == resource.RLIM_INFINITY or most_bytes < soft:
            resource.setrlimit(resource.RLIMIT_AS, (most_bytes, hard))


def _serve(parent: socket.socket) -> None:
    _limit_resources()
    while True:
        message, fds, _, _ = socket.recv_fds(parent, 64, 2)
        if not message:
            return
        signal.alarm(_SPARE_S + int(float(message) / _LEAST_SPEED))
        with os.fdopen(fds[0], "rb") as upload, os.fdopen(fds[1], "wb", buffering=0) as samples:
            answer = _answer(upload, samples, float(message))
        signal.alarm(0)
        parent.sendall(json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    _serve(socket.socket(fileno=sys.stdin.fileno()))
