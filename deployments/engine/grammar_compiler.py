"""Compiles a client's grammar in this process only after a sandbox process has compiled it.

Verdicts are cached. Clients take turns, on threads that nothing else uses, so a flood of slow
grammars delays no request without one, and another client's by one grammar at a time.
"""

import asyncio
import hashlib
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from weakref import WeakValueDictionary

from cachetools import LRUCache
from llguidance import LLTokenizer

from deployments.engine import grammar_sandbox
from deployments.engine.grammar import Grammar, bad_grammar
from deployments.engine.interfaces import Job, Tokenizer
from deployments.engine.reply import Reply
from deployments.errors import EngineFailure

_MOST_VERDICTS = 4096


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        # By digest: why the grammar is refused, or "".
        self._verdicts: LRUCache[bytes, str] = LRUCache(_MOST_VERDICTS)
        self._verdicts_lock = threading.Lock()
        self._server: subprocess.Popen[str] | None = None
        self._sandbox_thread = ThreadPoolExecutor(1, "grammar-sandbox")
        self._compile_thread = ThreadPoolExecutor(1, "grammar")
        self._client_locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    async def start_reply(self, job: Job) -> Reply:
        """The job's Reply, with its grammar if it has one. Never blocks the event loop."""
        grammar = await self.compile(job.grammar, job.client) if job.grammar else None
        if job.resume_ids:
            return await asyncio.to_thread(Reply, job, self._tokenizer, grammar)
        return Reply(job, self._tokenizer, grammar)

    async def compile(self, lark: str, client: str = "") -> Grammar:
        loop = asyncio.get_running_loop()
        digest = hashlib.sha256(lark.encode(errors="surrogatepass")).digest()
        if (cause := self._cached_verdict(digest)) is None:
            async with self._client_locks.setdefault((loop, client, "sandbox"), asyncio.Lock()):
                cause = await loop.run_in_executor(self._sandbox_thread, self._judge, lark, digest)
        if cause:
            raise bad_grammar(cause)
        async with self._client_locks.setdefault((loop, client, "compile"), asyncio.Lock()):
            return await loop.run_in_executor(self._compile_thread, Grammar, self._vocabulary, lark)

    def close(self) -> None:
        self._compile_thread.shutdown(wait=False)
        self._sandbox_thread.shutdown()
        self._stop_server()

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        """Slow, and first built on the sandbox's thread."""
        return self._tokenizer.grammar_vocabulary(self._vocab_size, sorted(self._tokenizer.eos_ids))

    def _cached_verdict(self, digest: bytes) -> str | None:
        with self._verdicts_lock:
            return self._verdicts.get(digest)

    def _judge(self, lark: str, digest: bytes) -> str:
        if (cause := self._cached_verdict(digest)) is None:  # it may have come while this queued
            cause = self._compile_in_sandbox(lark)
            with self._verdicts_lock:
                self._verdicts[digest] = cause
        return cause

    def _compile_in_sandbox(self, lark: str) -> str:
        try:
            if not self._server or self._server.poll() is not None:
                self._stop_server()
                self._start_server()
            assert self._server and self._server.stdout
            print(json.dumps(lark), file=self._server.stdin, flush=True)
            return json.loads(self._server.stdout.readline())
        except (OSError, json.JSONDecodeError) as error:
            self._stop_server()
            raise EngineFailure("the process that checks grammars has failed") from error

    def _start_server(self) -> None:
        vocabulary = self._vocabulary
        special = filter(vocabulary.is_special_token, range(vocabulary.vocab_size))
        description = {
            "size": vocabulary.vocab_size,
            "eos_id": vocabulary.eos_token,
            "special": {token: vocabulary.decode_str([token]) for token in special},
        }
        self._server = subprocess.Popen(
            [sys.executable, "-P", grammar_sandbox.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # A further malloc arena would take half of the sandbox's address space.
            env=os.environ | {"MALLOC_ARENA_MAX": "1", "RUST_BACKTRACE": "0"},
            process_group=0,  # out of Ctrl-C's reach; in a new session, Linux would void its nice
        )
        print(json.dumps(description), file=self._server.stdin, flush=True)

    def _stop_server(self) -> None:
        if server := self._server:
            self._server = None
            with suppress(OSError), server:  # closes its pipes, and reaps it
                server.kill()
