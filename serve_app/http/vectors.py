"""What the embedding dialects share: the limit on texts, and vectors in a JSON response."""

import asyncio
import base64
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Response
from pydantic import BeforeValidator, Field
from pydantic_core import to_json

from deployments.protocol.messages import TextVector

MAX_TEXTS = 2048
CUT_ENDS: dict[object, Literal["left", "right"]] = {"start": "left", "end": "right"}


def as_list(value: Any) -> Any:
    """A union with `str` would report a list that is too long as not being a string."""
    return [value] if isinstance(value, str) else value


TextList = Annotated[list[str], Field(min_length=1, max_length=MAX_TEXTS)]
Texts = Annotated[TextList, BeforeValidator(as_list, str | TextList)]


def _as_batch(inputs: Any) -> Any:
    is_one_list_of_ids = isinstance(inputs, list) and inputs and isinstance(inputs[0], int)
    return [inputs] if is_one_list_of_ids else as_list(inputs)


_Batch = Annotated[list[str | list[int]], Field(min_length=1, max_length=MAX_TEXTS)]
TextsOrIds = Annotated[_Batch, BeforeValidator(_as_batch, str | list[int] | _Batch)]


def floats(vector: TextVector) -> np.ndarray:
    return np.frombuffer(vector.data, "<f4")


def base64_text(vector: TextVector) -> str:
    return base64.b64encode(vector.data).decode()


async def vectors_response(content: Any) -> Response:
    """JSON of `content`, which may hold arrays.

    pydantic writes floats several times faster than `json`. The call back into Python for each
    array lets the event loop's thread run in between.
    """
    body = await asyncio.to_thread(
        to_json, content, ensure_ascii=True, fallback=lambda array: array.tolist()
    )
    return Response(body, media_type="application/json")
