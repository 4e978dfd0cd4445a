"""PORT RERANKER EMBEDDER: sentence-transformers, one request at a time on every core."""

import asyncio
import base64
import sys
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.compare.servers.web import serve

BATCH_SIZE = 8  # it sorts by length, so small batches pad far less than the default 32


def main() -> None:
    reranker = CrossEncoder(sys.argv[2], device="cpu", model_kwargs={"dtype": "float32"})
    embedder = SentenceTransformer(sys.argv[3], device="cpu", model_kwargs={"dtype": "float32"})
    thread = ThreadPoolExecutor(1)

    async def rerank(request: web.Request) -> web.Response:
        body = await request.json()
        work = thread.submit(reranker.rank, body["query"], body["documents"], batch_size=BATCH_SIZE)
        results = [
            {"index": int(each["corpus_id"]), "relevance_score": float(each["score"])}
            for each in await asyncio.wrap_future(work)
        ]
        return web.json_response({"results": results})

    async def embed(request: web.Request) -> web.Response:
        body = await request.json()
        work = thread.submit(embedder.encode, body["input"], batch_size=BATCH_SIZE)
        vectors = await asyncio.wrap_future(work)
        data = [{"embedding": base64.b64encode(each.tobytes()).decode()} for each in vectors]
        return web.json_response({"data": data})

    serve({"/v1/rerank": rerank, "/v1/embeddings": embed})


if __name__ == "__main__":
    main()
