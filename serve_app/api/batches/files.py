"""`/v1/files`: the input and the results of batches."""

import re
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import Query, Request, Response
from pydantic import BaseModel, Field
from sqlalchemy import Row, false

from deployments.errors import InvalidRequest, TooLarge
from serve_app.api.batches.owned import checked, found, owner, page_of, store_of
from serve_app.batches import files, tables
from serve_app.http.dialect import dialect
from serve_app.http.errors import Json, openai_error
from serve_app.http.flow_control import Download
from serve_app.http.openapi import OPENAI_ERRORS
from serve_app.http.upload import form_schema, read_upload

MAX_FILENAME_CHARS = 512
_FORM_BYTES = 2**16  # besides its file

routes = dialect("Batches", openai_error)
routes.responses = OPENAI_ERRORS


class FileFields(BaseModel):
    purpose: Literal["batch"]
    anchor: Literal["created_at"] = Field("created_at", alias="expires_after[anchor]")
    keep_s: int = Field(tables.KEEP_S, ge=1, le=tables.KEEP_S, alias="expires_after[seconds]")


@routes.post("/v1/files", summary="Upload a batch's input", openapi_extra=form_schema(FileFields))
async def upload_file(request: Request) -> Json:
    """JSON Lines in UTF-8. They are checked when a batch is made of them."""
    upload, fields = await read_upload(request, FileFields, files.MAX_FILE_BYTES + _FORM_BYTES)
    with upload.file as content:
        if content.seek(0, 2) > files.MAX_FILE_BYTES:
            raise TooLarge(f"is over the limit of {files.MAX_FILE_BYTES} bytes", "file")
        if len(name := upload.filename or "file.jsonl") > MAX_FILENAME_CHARS:
            raise InvalidRequest(f"its name is over {MAX_FILENAME_CHARS} characters", "file")
        file = await files.upload(store_of(request), owner(), name, content, fields.keep_s)
    return Json(_describe(file))


@routes.get("/v1/files", summary="List the caller's files")
async def list_files(
    request: Request,
    purpose: str | None = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
) -> Json:
    shown = files.visible_to(owner())
    if purpose:
        shown &= tables.files.c.purpose == purpose if purpose.isprintable() else false()
    return await page_of(request, tables.files, shown, _describe, after, limit, order == "desc")


@routes.get("/v1/files/{file_id}", summary="Describe a file")
async def retrieve_file(file_id: str, request: Request) -> Json:
    return Json(_describe(await _find(request, file_id)))


@routes.get("/v1/files/{file_id}/content", summary="Download a file")
async def download_file(file_id: str, request: Request) -> Response:
    file = await _find(request, file_id)
    plain_name = re.sub(r"[^\w.-]", "_", file.filename, flags=re.ASCII)
    names = f"filename=\"{plain_name}\"; filename*=UTF-8''{quote(file.filename, safe='')}"
    headers = {
        "Content-Type": "application/octet-stream",
        "Content-Length": str(file.size_bytes),
        "Content-Disposition": f"attachment; {names}",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
    return Download(files.read(store_of(request), file_id), headers)


@routes.delete("/v1/files/{file_id}", summary="Delete a file")
async def delete_file(file_id: str, request: Request) -> Json:
    """A batch that reads it goes on to its end."""
    await _find(request, file_id)
    await files.remove(store_of(request), file_id)
    return Json({"id": file_id, "object": "file", "deleted": True})


async def _find(request: Request, file_id: str) -> Row[Any]:
    file = await store_of(request).read(files.find, owner(), checked("file", file_id))
    return found("file", file_id, file)


def _describe(file: Row[Any]) -> dict[str, Any]:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size_bytes,
        "created_at": file.created_at,
        "expires_at": file.expires_at,
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
        "status_details": None,
    }
