"""Reads a multipart form with one file, which goes to disk, within bounds of size and time.

The file has no name, so it is private, and gone when it is closed or this process dies.
"""

from typing import Any, TypeVar

from fastapi import HTTPException, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from deployments.errors import InvalidRequest, Unavailable
from serve_app.http.body import body_chunks

MAX_UPLOAD_BYTES = 2**30
MAX_FIELD_BYTES = 64 * 2**10
_MAX_FIELDS = 32

Fields = TypeVar("Fields", bound=BaseModel)


class _Parser(MultiPartParser):
    """Writes on the event loop, into the page cache.

    Serve reads a body as fast as it comes, whether or not anyone takes it. While Starlette waited
    for a thread to write each chunk, most of a fast upload would queue in memory.
    """

    is_whole = False

    def on_end(self) -> None:
        self.is_whole = True

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if upload := self._current_part.file:
            upload.file.write(data[start:end])
        else:
            super().on_part_data(data, start, end)


async def read_upload(
    request: Request, fields: type[Fields], max_bytes: int = MAX_UPLOAD_BYTES
) -> tuple[UploadFile, Fields]:
    """The part named `file`, which the caller closes, and the others."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(
            415, "send the body as multipart/form-data, as `curl -F file=@...` does"
        )
    parser = _Parser(
        request.headers,
        body_chunks(request, max_bytes),
        max_files=1,
        max_fields=_MAX_FIELDS,
        max_part_size=MAX_FIELD_BYTES,
    )
    try:
        form = await parser.parse()
    except MultiPartException as error:
        hint = " A file's part needs a filename." if "maximum size" in error.message else ""
        raise InvalidRequest(f"the form cannot be read: {error.message}{hint}") from None
    except OSError as error:
        raise Unavailable(f"the server cannot store the upload: {error.strerror}") from None
    try:
        if not parser.is_whole:
            raise InvalidRequest("the form is cut short: it lacks its closing boundary")
        if not isinstance(file := form.get("file"), UploadFile):
            raise InvalidRequest("is required, as a part with a filename", "file")
        return file, _validate(form, fields)
    except BaseException:
        await form.close()
        raise


def form_schema(fields: type[BaseModel]) -> dict[str, Any]:
    """The `openapi_extra` of a route that calls `read_upload`."""
    schema = fields.model_json_schema()
    schema["properties"] = {"file": {"type": "string", "format": "binary"}, **schema["properties"]}
    content = {"multipart/form-data": {"schema": schema | {"required": ["file"]}}}
    return {"requestBody": {"required": True, "content": content}}


def _validate(form: FormData, fields: type[Fields]) -> Fields:
    """An empty field is one left out, and a list's name may end in `[]`."""
    values: dict[str, Any] = {}
    for key, value in form.multi_items():
        if isinstance(value, str) and value:
            name = key.removesuffix("[]")
            field = fields.model_fields.get(name)
            is_list = field is not None and field.default_factory is list
            values[name] = [*values.get(name, ()), value] if is_list else value
    try:
        return fields.model_validate(values)
    except ValidationError as error:
        found = error.errors(include_url=False, include_input=False, include_context=False)
    raise RequestValidationError([each | {"loc": ("body", *each["loc"])} for each in found])
