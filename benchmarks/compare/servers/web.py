"""What the small servers share: their routes, `/health`, and OpenAI's stream frames."""

import json
import sys
from collections.abc import Awaitable, Callable, Mapping

from aiohttp import web


def serve(routes: Mapping[str, Callable[[web.Request], Awaitable[web.StreamResponse]]]) -> None:
    async def health(_: web.Request) -> web.Response:
        return web.Response()

    app = web.Application()
    app.add_routes([*(web.post(*each) for each in routes.items()), web.get("/health", health)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, shutdown_timeout=1)


def text_frame(text: str) -> bytes:
    return _frame({"choices": [{"delta": {"content": text}}]})


def usage_frame(prompt_tokens: int, completion_tokens: int) -> bytes:
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return _frame({"usage": usage})


def _frame(chunk: object) -> bytes:
    return f"data: {json.dumps(chunk)}\n\n".encode()
