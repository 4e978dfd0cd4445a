"""PORT FOLDER: the usual first chat server, with a thread per request on `generate`."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from aiohttp import web
from transformers import AsyncTextIteratorStreamer, AutoModelForCausalLM, AutoTokenizer

from benchmarks.compare.servers.web import serve, text_frame, usage_frame


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[2])
    model = AutoModelForCausalLM.from_pretrained(sys.argv[2], dtype=torch.float32)
    threads = ThreadPoolExecutor(64)

    async def chat(request: web.Request) -> web.StreamResponse:
        body = await request.json()
        inputs = tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        streamer = AsyncTextIteratorStreamer(tokenizer, skip_prompt=True)
        length = {"min_new_tokens": body["max_tokens"], "max_new_tokens": body["max_tokens"]}
        work = threads.submit(
            model.generate, **inputs, **length, do_sample=False, streamer=streamer
        )
        response = web.StreamResponse()
        await response.prepare(request)
        async for text in streamer:
            await response.write(text_frame(text))
        prompt_tokens = inputs["input_ids"].shape[1]
        all_tokens = (await asyncio.wrap_future(work)).shape[1]
        await response.write(usage_frame(prompt_tokens, all_tokens - prompt_tokens))
        return response

    serve("/v1/chat/completions", chat)


if __name__ == "__main__":
    main()
