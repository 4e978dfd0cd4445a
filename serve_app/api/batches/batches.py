"""`/v1/batches`. These routes only write a batch down: a worker in some ingress runs it."""

import re
from typing import Annotated, Any, Literal

from fastapi import HTTPException, Query, Request
from pydantic import BaseModel, ConfigDict, Field, field_validator
from sqlalchemy import Row

from serve_app.api.batches.owned import checked, found, owner, page_of, store_of
from serve_app.batches import records, tables
from serve_app.batches.endpoints import ENDPOINTS
from serve_app.http.dialect import dialect
from serve_app.http.errors import Json, openai_error
from serve_app.http.openapi import OPENAI_ERRORS

_WINDOW = re.compile(r"([1-9][0-9]{0,6})([smhd])")
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_ENDS = ("completed", "failed", "expired", "cancelled")

routes = dialect("Batches", openai_error)
routes.responses = OPENAI_ERRORS

Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
]


class ExpiresAfter(BaseModel):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=1, le=tables.KEEP_S)


class BatchBody(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    input_file_id: str
    endpoint: str = Field(json_schema_extra={"enum": list(ENDPOINTS)})
    completion_window: str = "24h"
    """After this long the batch expires. A whole number of `s`, `m`, `h` or `d`, up to 30 days."""
    metadata: Metadata | None = None
    output_expires_after: ExpiresAfter | None = None
    """How long its results last once it has ended. Null is 30 days."""

    @field_validator("endpoint")
    @classmethod
    def _check_endpoint(cls, endpoint: str) -> str:
        if endpoint not in ENDPOINTS:
            raise ValueError(f"must be one of {', '.join(ENDPOINTS)}")
        return endpoint

    @field_validator("completion_window")
    @classmethod
    def _check_window(cls, window: str) -> str:
        if not 0 < _seconds_of(window) <= tables.KEEP_S:
            raise ValueError("must be such as 24h: a whole number of s, m, h or d, up to 30d")
        return window


@routes.post("/v1/batches", summary="Answer a file of requests with spare capacity")
async def create_batch(body: BatchBody, request: Request) -> Json:
    store, client, file_id = store_of(request), owner(), checked("file", body.input_file_id)
    keep_s = body.output_expires_after.seconds if body.output_expires_after else tables.KEEP_S
    fields = body.model_dump(exclude={"output_expires_after"}) | {"keep_output_s": keep_s}
    window_s = _seconds_of(body.completion_window)
    batch = await store.write(records.create, client, fields, window_s, store.quota_bytes(client))
    request.app.state.batch_worker.wake()
    return Json(_describe(found("file", file_id, batch)))


@routes.get("/v1/batches", summary="List the caller's batches, newest first")
async def list_batches(
    request: Request, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Json:
    own = tables.batches.c.client == owner()
    return await page_of(request, tables.batches, own, _describe, after, limit)


@routes.get("/v1/batches/{batch_id}", summary="Give a batch's status and progress")
async def retrieve_batch(batch_id: str, request: Request) -> Json:
    batch = await store_of(request).read(records.find, owner(), checked("batch", batch_id))
    return Json(_describe(found("batch", batch_id, batch)))


@routes.post("/v1/batches/{batch_id}/cancel", summary="Stop a batch, and keep its answers so far")
async def cancel_batch(batch_id: str, request: Request) -> Json:
    row = await store_of(request).write(records.cancel, owner(), checked("batch", batch_id))
    if not (batch := found("batch", batch_id, row)).cancelling_at:
        raise HTTPException(409, f"the batch has ended already, as {batch.status}")
    request.app.state.batch_worker.wake()
    return Json(_describe(batch))


def _seconds_of(window: str) -> int:
    parts = _WINDOW.fullmatch(window)
    return int(parts[1]) * _UNITS_S[parts[2]] if parts else 0


def _describe(batch: Row[Any]) -> dict[str, Any]:
    same = ("id", "endpoint", "model", "status", "input_file_id", "completion_window", "metadata")
    times = ("created_at", "in_progress_at", "expires_at", "cancelling_at")
    return {
        "object": "batch",
        **{name: getattr(batch, name) for name in (*same, *times)},
        **{f"{end}_at": batch.ended_at if batch.status == end else None for end in _ENDS},
        "finalizing_at": batch.ended_at if batch.status == "completed" else None,
        "output_file_id": batch.output_file_id if batch.ended_at else None,
        "error_file_id": batch.error_file_id if batch.ended_at else None,
        "errors": batch.errors and {"object": "list", "data": batch.errors},
        "waiting_for": batch.waiting_for,
        "request_counts": {name: getattr(batch, name) for name in tables.COUNTS},
        "usage": {
            "input_tokens": batch.input_tokens,
            "input_tokens_details": {"cached_tokens": batch.cached_tokens},
            "output_tokens": batch.output_tokens,
            "output_tokens_details": {"reasoning_tokens": batch.reasoning_tokens},
            "total_tokens": batch.input_tokens + batch.output_tokens,
        },
    }
