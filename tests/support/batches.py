"""Writes batches' input and reads their results, on the real ingress around stand-in replicas."""

import asyncio
import json
from contextlib import asynccontextmanager

import openai

from serve_app.batches.worker import BatchWorker
from tests.support.store import serving_with

CHAT = "/v1/chat/completions"
ENDS = ("completed", "failed", "expired", "cancelled")


def chat(text="Hi", **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 2, **fields}


def line(custom_id, body=None, url=CHAT):
    body = chat() if body is None else body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def jsonl(bodies, url=CHAT):
    """Each line's custom_id is its index."""
    return "".join(f"{line(str(at), body, url)}\n" for at, body in enumerate(bodies)).encode()


def by_id(*contents):
    """The lines of result files. No custom_id may come twice."""
    lines = [json.loads(each) for content in contents for each in content.splitlines()]
    found = {each["custom_id"]: each for each in lines}
    assert len(found) == len(lines) == len({each["id"] for each in lines})
    return found


class User:
    """The holder of one key, with the `openai` SDK."""

    def __init__(self, http, key="unused"):
        self.http, self.api = http, http.api
        self.sdk = openai.AsyncOpenAI(
            base_url=str(http.base_url.join("v1")), api_key=key, max_retries=0, http_client=http
        )

    async def upload(self, content, name="in.jsonl", **options):
        return await self.sdk.files.create(file=(name, content), purpose="batch", **options)

    async def start(self, content, endpoint=CHAT, completion_window="24h", **options):
        file = await self.upload(content)
        return await self.sdk.batches.create(
            input_file_id=file.id, endpoint=endpoint, completion_window=completion_window, **options
        )

    async def wait(self, batch, check=lambda batch: batch.status in ENDS):
        async with asyncio.timeout(60):
            while not check(batch := await self.sdk.batches.retrieve(batch.id)):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        return batch

    async def run(self, content, endpoint=CHAT, **options):
        return await self.wait(await self.start(content, endpoint, **options))

    async def read(self, *file_ids):
        return by_id(*[(await self.sdk.files.content(each)).content for each in file_ids if each])

    async def results(self, batch):
        return await self.read(batch.output_file_id, batch.error_file_id)


@asynccontextmanager
async def working(api):
    api.state.fleet.is_stopping = False
    api.state.batch_worker = worker = BatchWorker(api)
    try:
        yield worker
    finally:
        await worker.close()


@asynccontextmanager
async def batching(store, *models, **args):
    """A `User` of an ingress with a worker."""
    async with serving_with(store, *models, **args) as http, working(http.api):
        yield User(http)
