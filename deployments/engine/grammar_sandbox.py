"""Compiles untrusted grammars where a crash, a loop or a huge allocation harms nothing.

Run as a script, this is a fork server that imports only llguidance. Its first line of input
describes the vocabulary. Each further line is a grammar, which a forked child compiles within
limits of CPU time, memory and stack. It answers with a line: why the grammar is refused, or
nothing. All lines are JSON. The server ends when its input does.
"""

import json
import os
import resource
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

LIMITS = LLParserLimits(verbose_errors=False)  # the verbose form quotes the reply
CPU_S = 2
MEMORY_BYTES = 256 * 2**20  # of address space, beyond the interpreter's
STACK_BYTES = 2**20  # a fraction of what any thread that uses the grammar later has
_WALL_S = 60  # on a very busy machine, the CPU limit alone could take minutes to reach
_NICENESS = 5  # it gets a quarter of a core that the model wants too
_LONGEST_CAUSE_CHARS = 300
_TOO_LARGE = (
    "it is too large or too deeply nested to compile. Use fewer levels of nesting and references, "
    "and lower bounds on repetition, such as maxItems"
)


def explain(error: str) -> str:
    """llguidance's error, for the client. Its panics are overflows of internal tables."""
    cause = error.strip().partition("\n")[0]
    return _TOO_LARGE if "panic:" in cause else cause[:_LONGEST_CAUSE_CHARS]


class _ByteVocabulary:
    """The model's special tokens at their ids, then one token for each byte. It builds quickly."""

    bos_token_id = None

    def __init__(self, size: int, eos_id: int, special: dict[str, str]) -> None:
        self.eos_token_id = eos_id
        self.special_token_ids = [int(token) for token in special]
        self.tokens = [special.get(str(token), "").encode() for token in range(size)]
        self.tokens += [bytes([byte]) for byte in range(256)]
        self._size = size

    def __call__(self, text: bytes) -> list[int]:
        return [self._size + byte for byte in text]


def _compile_in_child(vocabulary: LLTokenizer, lark: str) -> str:
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            _limit_resources()
            thread = threading.Thread(target=_compile, args=(vocabulary, lark, writing))
            thread.start()
            thread.join()
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        verdict = pipe.read()
    os.waitpid(pid, 0)
    return json.loads(verdict) if verdict else _TOO_LARGE


def _limit_resources() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_S, CPU_S))
    if sys.platform == "linux":  # macOS does not apply it
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        most_bytes = pages * resource.getpagesize() + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    threading.stack_size(STACK_BYTES)
    signal.alarm(_WALL_S)


def _compile(vocabulary: LLTokenizer, lark: str, verdict_fd: int) -> None:
    matcher = LLMatcher(vocabulary, lark, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    cause = (explain(matcher.get_error()) or "it is invalid") if matcher.is_error() else ""
    os.write(verdict_fd, json.dumps(cause).encode())


def _serve(description: dict[str, Any]) -> None:
    vocabulary = LLTokenizer(TokenizerWrapper(_ByteVocabulary(**description)))
    os.nice(_NICENESS)
    for line in sys.stdin:
        print(json.dumps(_compile_in_child(vocabulary, json.loads(line))), flush=True)


if __name__ == "__main__":
    _serve(json.loads(sys.stdin.readline()))
