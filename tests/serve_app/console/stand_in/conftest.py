"""The real ingress application serves the page, with API keys on and no Ray.

The test gives the fleet's answers, so it can hold a stream at any token, and show states that a
healthy fleet cannot be put in.
"""

import asyncio
import threading
from collections import deque
from types import SimpleNamespace

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Mount, Route

from serve_app.config import DEFAULT_KEYS_ENV, FleetConfig
from serve_app.ingress import build_api
from serve_app.local.local_ray import free_port
from tests.serve_app.console.steps import chunk, event
from tests.support.fleet import wait_for

KEYS = {"alice": "sk-4f1d9c0b7a", "bob": "sk-83e5a27c6d"}
KINDS = {
    "chat": "chat",
    "bot": "action",
    "vectors": "embedding",
    "ranker": "reranker",
    "gpt": "gpt",
}


class HeldStream:
    """Stays open, and sends what the test gives it."""

    def __init__(self):
        self._frames = deque()

    def send(self, *frames):
        self._frames.extend(frames)

    def finish(self, text):
        self.send(chunk(content=text), chunk("stop"), "[DONE]")

    async def events(self):
        while True:
            while self._frames:
                yield event(frame := self._frames.popleft())
                if frame == "[DONE]":
                    return
            await asyncio.sleep(0.01)


@pytest.fixture(scope="module")
def fleet():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(DEFAULT_KEYS_ENV, "\n".join(f"{name}: {key}" for name, key in KEYS.items()))
        api = build_api(FleetConfig(models={}))
    port = free_port()
    fleet = SimpleNamespace(url=f"http://127.0.0.1:{port}", keys=KEYS, streams=deque())
    fleet.next_stream = lambda: wait_for(lambda: fleet.streams) and fleet.streams.popleft()

    async def hold(request):
        await request.body()
        fleet.streams.append(stream := HeldStream())
        return StreamingResponse(stream.events())

    async def describe(request):
        return JSONResponse({"models": {name: {"kind": kind} for name, kind in KINDS.items()}})

    async def read_plan(request):
        if not fleet.needs_key:
            return JSONResponse(fleet.plan)
        for name, key in KEYS.items():
            if request.headers.get("authorization") == f"Bearer {key}":
                return JSONResponse(fleet.plan | {"client": {"name": name, "admin": False}})
        return JSONResponse({}, 401)

    async def list_models(request):
        return JSONResponse({"data": fleet.cards})

    held = ("/v1/chat/completions", "/models/gpt/generate/stream")
    routes = [Route(path, hold, methods=["POST"]) for path in held]
    routes += [Route("/", describe), Route("/plan", read_plan), Route("/v1/models", list_models)]
    app = Starlette(routes=[*routes, Mount("", api)])
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="warning"))
    thread = threading.Thread(target=server.run)
    thread.start()
    wait_for(lambda: server.started)
    yield fleet
    server.should_exit = True
    thread.join()


def model(kind):
    load = {"in_flight": 0, "running": 0, "asleep": 0, "tokens_per_s": 0, "requests_per_s": 0}
    sizes = {"replicas": 1, "min_replicas": 0, "max_replicas": 2, "num_cpus": 1, "ram_bytes": 2**30}
    known = {"kind": kind, "status": "healthy", "backend": "x", "share": {"device": "cpu"}}
    return known | sizes | {"load": load}


@pytest.fixture(autouse=True)
def plan(fleet):
    models = {name: model(kind) for name, kind in KINDS.items()}
    fleet.plan = {"models": models, "failed": {}, "pools": {}, "scalings": [], "cpus": 4}
    fleet.plan |= {"ram_bytes": 2**33, "dashboard_url": "http://127.0.0.1:8265", "client": None}
    fleet.needs_key, fleet.cards = False, []
    fleet.streams.clear()
    return fleet.plan
