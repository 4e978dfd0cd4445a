"""PORT FOLDER: sentence-transformers' CrossEncoder, one request at a time on every core."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from sentence_transformers import CrossEncoder

from benchmarks.compare.servers.web import serve

BATCH_SIZE = 8  # `predict` sorts by length, so small batches pad far less than the default 32


def main() -> None:
    model = CrossEncoder(sys.argv[2], device="cpu", model_kwargs={"dtype": "float32"})
    thread = ThreadPoolExecutor(1)

    async def rerank(request: web.Request) -> web.Response:
        body = await request.json()
        work = thread.submit(model.rank, body["query"], body["documents"], batch_size=BATCH_SIZE)
        results = [
            {"index": int(each["corpus_id"]), "relevance_score": float(each["score"])}
            for each in await asyncio.wrap_future(work)
        ]
        return web.json_response({"results": results})

    serve("/v1/rerank", rerank)


if __name__ == "__main__":
    main()
