"""Reads and validates a JSON body within bounds of time and memory, and without blocking others.

A parsed value takes up to 30 times the memory of its JSON, and a validation error 300 times. So
values are counted before any is built, and validation stops at the first bad item of a collection.
"""

import asyncio
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from functools import cache, partial
from itertools import accumulate
from typing import Any, TypeVar

from fastapi import HTTPException, Request
from fastapi.exceptions import RequestValidationError
from pydantic import VERSION, BaseModel, TypeAdapter
from pydantic_core import SchemaValidator, ValidationError, core_schema, from_json

from deployments.errors import FleetError
from serve_app.http.errors import MAX_VIOLATIONS
from serve_app.http.image_memory import Hold
from serve_app.http.image_parts import SentImage, locate_images
from serve_app.http.lifted_strings import LiftedStrings
from serve_app.http.limits import (
    MAX_BODY_BYTES,
    MAX_IMAGE_BODY_BYTES,
    MAX_JSON_CONTAINERS,
    MAX_JSON_DEPTH,
    MAX_JSON_VALUES,
    ImageBody,
)

BODY_PAUSE_TIMEOUT_S = 10.0
BODY_TIMEOUT_S = 120.0
_SLOWEST_BYTES_PER_S = 128 * 2**10  # what is past MAX_BODY_BYTES adds time at this rate
_SLICE_BYTES = 32 * 2**10  # about a millisecond's work; a larger body is parsed in a thread
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as signed bytes
_NOT_MARKS = bytes(set(range(256)) - set(b'[{]},"'))
_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")
_LARGE_BODIES = ThreadPoolExecutor(1, "body")  # one at a time, which bounds their memory too

T = TypeVar("T")


class ValidatedRequest(Request):
    """Gives FastAPI a body that is already an instance of the route's type."""

    async def read(self, body_type: Any) -> None:
        strings = await self._receive_all(takes_images=issubclass(body_type, ImageBody))
        self._bytes = bytes(strings.text).removeprefix(BOM_UTF8)
        # Other types are what a foreign web page can send without the browser asking first.
        if "json" not in self.headers.get("content-type", "json").lower():
            raise HTTPException(415, "send the body with `Content-Type: application/json`")
        await check_shape(self._bytes)
        parse = partial(_parse_with_images, self._bytes, strings, _fail_fast_validator(body_type))
        self._value = await parse_soon(parse, strings.fed_bytes)

    async def body(self) -> bytes:
        return self._bytes

    async def json(self) -> Any:
        return self._value

    async def _receive_all(self, takes_images: bool) -> LiftedStrings:
        strings, hold = LiftedStrings(is_on=takes_images), Hold.of(self)
        max_bytes = MAX_IMAGE_BODY_BYTES if takes_images else MAX_BODY_BYTES
        async with aclosing(body_chunks(self, max_bytes)) as chunks:
            async for chunk in chunks:
                for start in range(0, len(chunk), _SLICE_BYTES):
                    if start:
                        await asyncio.sleep(0)
                    strings.feed(chunk[start : start + _SLICE_BYTES])
                    _check_text_size(len(strings.text))
                    hold.grow_to(strings.fed_bytes - len(strings.text))
        return strings


async def parse_soon(parse: Callable[[], T], size_bytes: int) -> T:
    """At once for a small text, and in a thread for a large one."""
    if size_bytes <= _SLICE_BYTES:
        return parse()
    return await asyncio.get_running_loop().run_in_executor(_LARGE_BODIES, parse)


async def body_chunks(request: Request, max_bytes: int) -> AsyncGenerator[bytes, None]:
    """A body as it arrives, for a route that reads its own. Raises a 413 or a 408."""
    too_large = f"the body is over the limit of {max_bytes} bytes"
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise HTTPException(413, too_large)
    now = asyncio.get_running_loop().time
    size, started_s = 0, now()
    async with aclosing(request.stream()) as stream:
        while True:
            allowed_s = BODY_TIMEOUT_S + max(0, size - MAX_BODY_BYTES) // _SLOWEST_BYTES_PER_S
            wait_s = min(BODY_PAUSE_TIMEOUT_S, started_s + allowed_s - now())
            try:
                async with asyncio.timeout(wait_s):
                    chunk = await anext(stream, None)
            except TimeoutError:
                limits = f"{allowed_s:g} s, with no pause over {BODY_PAUSE_TIMEOUT_S:g} s"
                raise HTTPException(408, f"the body must arrive within {limits}") from None
            if not chunk:
                return
            if (size := size + len(chunk)) > max_bytes:
                raise HTTPException(413, too_large)
            yield chunk


def _check_text_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        cause = f"the body, without any images, is over the limit of {MAX_BODY_BYTES} bytes"
        raise HTTPException(413, cause)


async def check_shape(body: bytes) -> None:
    """Count the brackets and commas outside strings, a slice at a time."""
    depth = containers = commas = 0
    in_string, escape = False, b""
    for start in range(0, len(body), _SLICE_BYTES):
        if start:
            await asyncio.sleep(0)
        text = (escape + body[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        marks = text.replace(b'\\"', b"").translate(None, _NOT_MARKS)
        parts = marks.replace(b'""', b"").split(b'"')  # most strings are empty by now
        outside = b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
        steps = outside.translate(_DEPTH_STEPS, b",")
        depths = list(accumulate(memoryview(steps).cast("b"), initial=depth))
        depth = depths[-1]
        containers += steps.count(1)
        commas += outside.count(b",")
        if max(depths) > MAX_JSON_DEPTH:
            raise _invalid(f"nested more than {MAX_JSON_DEPTH} levels deep")
        if containers > MAX_JSON_CONTAINERS:
            raise _invalid(f"it has more than {MAX_JSON_CONTAINERS} arrays and objects")
        if commas >= MAX_JSON_VALUES:
            raise _invalid(f"it has more than {MAX_JSON_VALUES} values")


def _parse_with_images(text: bytes, strings: LiftedStrings, validator: SchemaValidator) -> Any:
    value, images = _parse(text, validator)
    if others := strings.others_than(images):
        _check_text_size(len(text) + sum(map(len, others.values())))
        value, images = _parse(strings.put_back(text, others), validator)
    strings.hand_over(images)
    return value


def _parse(body: bytes, validator: SchemaValidator) -> tuple[Any, list[SentImage]]:
    """As strict JSON: no NaN and no lone surrogate."""
    try:
        # This holds the GIL, and with the cache of strings a large object takes half as long again.
        value = from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise _invalid(str(error)) from None
    seen: list[SentImage] = []
    try:
        value = validator.validate_python(value, from_attributes=True, context=seen)
        return value, list(locate_images(value)) if seen else []
    except ValidationError as error:
        found = error.errors(include_url=False, include_input=False, include_context=False)
    raise RequestValidationError(
        [each | {"loc": ("body", *each["loc"])} for each in found[:MAX_VIOLATIONS]]
    )


def _invalid(cause: str) -> RequestValidationError:
    violation = {"loc": ("body",), "msg": f"invalid JSON: {cause}", "type": "json_invalid"}
    return RequestValidationError([violation])


def check_fail_fast() -> None:
    """Raises unless validation stops at the first bad item, which takes a private option."""

    class Inner(BaseModel):
        items: list[int]

    class Outer(BaseModel):
        inner: Inner

    errors = 0
    with suppress(TypeError):  # the option is gone
        try:
            _fail_fast_validator(Outer).validate_python({"inner": {"items": [None, None]}})
        except ValidationError as error:
            errors = error.error_count()
    if errors != 1:
        raise FleetError(
            f"pydantic {VERSION} cannot stop at a body's first bad item, so one request could "
            "exhaust the ingress's memory. Install pydantic 2.14"
        )


@cache
def _fail_fast_validator(body_type: Any) -> SchemaValidator:
    # A prebuilt validator is a model's own, which would report every bad item.
    return SchemaValidator(_fail_fast(TypeAdapter(body_type).core_schema), _use_prebuilt=False)


def _fail_fast(schema: Any) -> Any:
    """A copy of a pydantic core schema."""
    if type(schema) in (list, tuple):
        return type(schema)(map(_fail_fast, schema))
    if type(schema) is not dict:
        return schema
    kind = schema.get("type")
    copy = {
        key: value if (kind, key) == ("default", "default") else _fail_fast(value)
        for key, value in schema.items()
    }
    if kind in _COLLECTIONS:
        copy["fail_fast"] = True
    if kind == "dict" and "max_length" in copy:  # pydantic would count after checking every item
        counted = core_schema.dict_schema(max_length=copy["max_length"])
        return core_schema.chain_schema([counted, copy])
    if kind == "model-fields":  # a Python call for each object lets other threads have the GIL
        return core_schema.no_info_before_validator_function(lambda value: value, copy)
    return copy
