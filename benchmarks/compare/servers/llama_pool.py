"""PORT GGUF PROCESSES: a pool of one-thread `Llama` processes behind llama-server's `/completion`.

They map the same file, so its weights are in memory once.
"""

import asyncio
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import Any

from aiohttp import web
from llama_cpp import Llama, LlamaGrammar

from benchmarks.compare.servers.web import serve


@cache
def _model() -> Llama:
    return Llama(
        sys.argv[2], n_ctx=512, n_threads=1, n_threads_batch=1, flash_attn=True, verbose=False
    )


def _load() -> None:
    _model()


def _complete(body: dict[str, Any]) -> str:
    sampling = {key: body[key] for key in ("temperature", "top_k", "top_p", "min_p")}
    grammar = LlamaGrammar.from_string(body["grammar"], verbose=False)
    answer: Any = _model()(
        body["prompt"], max_tokens=body["n_predict"], grammar=grammar, **sampling
    )
    return answer["choices"][0]["text"]


def main() -> None:
    # Forked, so that they share the interpreter's pages too. A pool each, so that every process
    # has loaded before the server answers.
    fork = multiprocessing.get_context("fork")
    idle: asyncio.Queue[ProcessPoolExecutor] = asyncio.Queue()
    for _ in range(int(sys.argv[3])):
        worker = ProcessPoolExecutor(1, fork)
        worker.submit(_load).result()
        idle.put_nowait(worker)

    async def complete(request: web.Request) -> web.Response:
        body = await request.json()
        worker = await idle.get()
        try:
            text = await asyncio.wrap_future(worker.submit(_complete, body))
        finally:
            idle.put_nowait(worker)
        return web.json_response({"content": text})

    serve("/completion", complete)


if __name__ == "__main__":
    main()
