"""Splits a batch's input file into lines, and checks each, without holding up the event loop.

A line's `body` is checked later, by the dialect that answers it.
"""

import asyncio
import codecs
import json
import re
import zlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic_core import from_json, to_json

from serve_app.batches.endpoints import ENDPOINTS, Endpoint
from serve_app.http.body import check_shape, parse_soon
from serve_app.http.limits import MAX_BODY_BYTES

MAX_LINES = 50_000
MAX_LINE_BYTES = MAX_BODY_BYTES
MAX_CUSTOM_ID_CHARS = 512

_TEXT = re.compile(rb"\S[^\n]*")
_WIDE_TEXT = re.compile(rb"\xff\xfe|\xfe\xff|\0{0,3}\{\0|\0\0\xfe\xff")  # UTF-16 or UTF-32
_POSITION = re.compile(r" at line \d+ column")
_PROMPT_FIELDS = ("tools", "instructions", "messages", "prompt", "input", "query")  # as read
# Of the prompt, the sort key has a byte for each block: small ones first, then large ones.
_BLOCK_ENDS = (*range(64, 2**15, 64), *range(2**15, 2**19, 1024))


class BadLine(Exception):
    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code, self.param = code, param

    def at(self, line: int | None) -> dict[str, Any]:
        """An entry of a batch's `errors`."""
        return {"code": self.code, "line": line, "message": str(self), "param": self.param}


@dataclass(frozen=True)
class RawLine:
    number: int  # from 1, with blank lines counted, as in an editor
    start: int  # in bytes from the start of the file
    text: bytes


@dataclass(frozen=True)
class CheckedLine:
    custom_id: str
    model: str | None
    prefix_key: bytes


async def split_lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[RawLine]:
    """Those that are not blank. A line that is too long comes cut, and is the last."""
    pending, start, number = bytearray(), 0, 1
    async for chunk in _then(chunks, b"\n"):
        pending += chunk
        end = pending.rfind(b"\n", len(pending) - len(chunk)) + 1
        if not end and len(pending) > MAX_LINE_BYTES:
            yield RawLine(number, start, bytes(pending))
            return
        whole, counted = bytes(pending[:end]), 0
        del pending[:end]
        for found in _TEXT.finditer(whole):
            number += whole.count(b"\n", counted, found.start())
            counted = found.end()
            # Files that were joined with `cat` have a byte order mark at each joint.
            if text := found[0].removeprefix(codecs.BOM_UTF8).lstrip():
                yield RawLine(number, start + found.end() - len(text), text)
            await asyncio.sleep(0)
        number += whole.count(b"\n", counted)
        start += end
        await asyncio.sleep(0)


def check_encoding(first: RawLine) -> None:
    if _WIDE_TEXT.match(first.text):
        raise BadLine("invalid_encoding", "the file is UTF-16 or UTF-32. Save it as UTF-8")


async def check_line(text: bytes, endpoint: Endpoint) -> CheckedLine:
    """Raises BadLine."""
    if len(text) > MAX_LINE_BYTES:
        raise BadLine("line_too_long", f"the line is over the limit of {MAX_LINE_BYTES} bytes")
    try:
        await check_shape(text)
    except RequestValidationError as error:
        raise BadLine("invalid_json_line", error.errors()[0]["msg"]) from None
    return await parse_soon(lambda: _check_fields(_parse(text), endpoint), len(text))


async def request_of(text: bytes) -> tuple[str, bytes]:
    """The custom_id and the body of a line that has been checked."""

    def split() -> tuple[str, bytes]:
        line = _parse(text)
        return line["custom_id"], to_json(line["body"])

    return await parse_soon(split, len(text))


def prefix_key(body: dict[str, Any]) -> bytes:
    """Sorted by this, prompts that start alike are neighbours, however long that start is."""
    prompt = memoryview(to_json([body.get(field) for field in _PROMPT_FIELDS]))
    key, start = bytearray(), 0
    for end in _BLOCK_ENDS:
        if end > len(prompt):
            break
        key.append(zlib.crc32(prompt[start:end]) & 0xFF)
        start = end
    return bytes(key)


async def _then(chunks: AsyncIterator[bytes], last: bytes) -> AsyncIterator[bytes]:
    async for chunk in chunks:
        yield chunk
    yield last


def _parse(text: bytes) -> dict[str, Any]:
    try:
        text.decode()
    except UnicodeDecodeError as error:
        message = f"byte {error.start + 1} of the line is not UTF-8. Save the file as UTF-8"
        raise BadLine("invalid_encoding", message) from None
    rule = "Each line must be one whole JSON object, with custom_id, method, url and body"
    try:
        line = from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        cause = _POSITION.sub(" at column", str(error))
        raise BadLine("invalid_json_line", f"invalid JSON: {cause}. {rule}") from None
    if not isinstance(line, dict):
        raise BadLine("invalid_json_line", f"this is no object. {rule}")
    return line


def _check_fields(line: dict[str, Any], endpoint: Endpoint) -> CheckedLine:
    for field in ("custom_id", "body"):
        if line.get(field) is None:
            raise BadLine("missing_required_parameter", f"{field} is required", field)
    custom_id, body = line["custom_id"], line["body"]
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= MAX_CUSTOM_ID_CHARS:
        message = f"custom_id must be a string of 1 to {MAX_CUSTOM_ID_CHARS} characters"
        raise BadLine("invalid_custom_id", message, "custom_id")
    if line.get("method", "POST") not in ("POST", "post"):
        raise BadLine("invalid_method", "method must be POST", "method")
    url = line.get("url", endpoint.path)
    if not isinstance(url, str) or ENDPOINTS.get(url) is not endpoint:
        message = f"url is {json.dumps(url)[:100]}, and the batch's endpoint is {endpoint.path}"
        raise BadLine("mismatched_url", message, "url")
    if not isinstance(body, dict):
        raise BadLine("invalid_body", "body must be an object", "body")
    for field in ("stream", "background"):
        if body.get(field):
            message = f"body.{field} must be false or left out: a line gets one whole answer"
            raise BadLine("unsupported_parameter", message, f"body.{field}")
    model = body.get("model")
    return CheckedLine(custom_id, model if isinstance(model, str) else None, prefix_key(body))
