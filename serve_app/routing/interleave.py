"""Reads the several replies of one request as one stream."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from deployments.protocol.messages import Delta


async def interleave(
    replies: Sequence[AsyncGenerator[Delta, None]], width: int
) -> AsyncGenerator[tuple[int, Delta], None]:
    """Read `width` replies at a time. The first error ends them all."""
    items: asyncio.Queue[tuple[int, Delta] | Exception] = asyncio.Queue(width)
    todo = iter(enumerate(replies))

    async def read() -> None:
        try:
            for index, reply in todo:
                async with aclosing(reply) as deltas:
                    async for delta in deltas:
                        await items.put((index, delta))
        except Exception as error:
            await items.put(error)

    readers = [asyncio.create_task(read()) for _ in range(width)]
    unopened, unfinished, held = set(range(width)), len(replies), []
    try:
        while unfinished:
            if isinstance(item := await items.get(), Exception):
                raise item
            held.append(item)
            unopened.discard(item[0])
            unfinished -= item[1].finish_reason is not None
            if not unopened:
                for item in held:
                    yield item
                held = []
    finally:
        for reader in readers:
            reader.cancel()
