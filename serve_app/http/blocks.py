"""A chat reply as blocks of reasoning, text and tool calls, of which one is open at a time.

OpenAI's Responses and Anthropic's Messages both have this form, streamed and whole.
"""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from fastapi import Response

from deployments.protocol.messages import Conversation, Delta, GenerateRequest
from serve_app.http.errors import Json, Problem
from serve_app.http.output_parser import CallCheck, ReplyParser
from serve_app.http.sse import EventStream
from serve_app.routing.router import Model

BlockKind = Literal["reasoning", "text", "call"]
Event = dict[str, Any]
"""A server-sent event's data. Its `type` is the event's name too."""


@dataclass
class Block:
    kind: BlockKind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)


BeforeEnd = Callable[[list[Block], Delta], Awaitable[None]]
"""Is awaited with a whole reply, before the client is told that it has ended."""


class BlockFormat(Protocol):
    """How a dialect writes one reply."""

    def whole(self, blocks: list[Block], last: Delta) -> dict[str, Any]: ...

    def start(self, first: Delta) -> Iterator[Event]: ...

    def open(self, block: Block) -> Iterator[Event]: ...

    def extend(self, block: Block, piece: str) -> Iterator[Event]: ...

    def close(self, block: Block) -> Iterator[Event]: ...

    def keep_alive(self) -> Iterator[Event]: ...

    def end(self, blocks: list[Block], last: Delta) -> Iterator[Event]: ...

    def fail(self, problem: Problem) -> Iterator[Event]: ...


class BlockWriter:
    def __init__(self, parser: ReplyParser, block_format: BlockFormat) -> None:
        self.blocks: list[Block] = []  # those that are closed
        self._parser = parser
        self._format = block_format
        self._open: Block | None = None

    def feed(self, delta: Delta) -> Iterator[Event]:
        parts = self._parser.feed(delta)
        if parts.reasoning:
            yield from self._write("reasoning", parts.reasoning)
        if parts.content:
            yield from self._write("text", parts.content)
        for call in parts.calls:
            function = call["function"]
            yield from self._close()
            block = Block("call", len(self.blocks), call["id"], function["name"])
            block.pieces.append(function["arguments"])
            self.blocks.append(block)
            yield from self._format.open(block)
            yield from self._format.extend(block, block.text)
            yield from self._format.close(block)
        if delta.finish_reason:
            yield from self._close()

    def _write(self, kind: BlockKind, text: str) -> Iterator[Event]:
        if self._open is None or self._open.kind != kind:
            yield from self._close()
            self._open = Block(kind, len(self.blocks))
            yield from self._format.open(self._open)
        self._open.pieces.append(text)
        yield from self._format.extend(self._open, text)

    def _close(self) -> Iterator[Event]:
        if block := self._open:
            self.blocks.append(block)
            self._open = None
            yield from self._format.close(block)


async def respond_in_blocks(
    model: Model,
    call: GenerateRequest,
    block_format: BlockFormat,
    stream: bool,
    deadline_ms: float | None,
    accepts: CallCheck | None = None,
    before_end: BeforeEnd | None = None,
) -> Response:
    if not stream:
        writer = _writer_for(call, block_format, accepts)
        (reply,) = await model.complete([call], deadline_ms)
        for _ in writer.feed(reply):
            pass
        if before_end:
            await before_end(writer.blocks, reply)
        return Json(block_format.whole(writer.blocks, reply))

    async def frames() -> AsyncGenerator[str, None]:
        reply = reply_events(model, call, block_format, deadline_ms, accepts, before_end)
        async with aclosing(reply):
            async for events in reply:
                yield frames_of(events)

    return await EventStream(
        frames(),
        lambda error: frames_of(block_format.fail(error)),
        keep_alive=lambda: frames_of(block_format.keep_alive()),
    ).opened()


async def reply_events(
    model: Model,
    call: GenerateRequest,
    block_format: BlockFormat,
    deadline_ms: float | None,
    accepts: CallCheck | None = None,
    before_end: BeforeEnd | None = None,
) -> AsyncGenerator[list[Event], None]:
    """The events of each delta, and then those that end the reply."""
    writer = _writer_for(call, block_format, accepts)
    async with aclosing(model.generate([call], deadline_ms)) as deltas:
        async for _, delta in deltas:
            yield [*(block_format.start(delta) if delta.opening else ()), *writer.feed(delta)]
    if before_end:
        await before_end(writer.blocks, delta)
    yield list(block_format.end(writer.blocks, delta))


def frames_of(events: Iterable[Event]) -> str:
    return "".join([f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events])


def _writer_for(
    call: GenerateRequest, block_format: BlockFormat, accepts: CallCheck | None
) -> BlockWriter:
    assert isinstance(call.prompt, Conversation)
    return BlockWriter(ReplyParser(call.prompt, accepts=accepts), block_format)
