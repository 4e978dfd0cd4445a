"""What the OpenAPI document says beyond the request types: error statuses, keys and examples."""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

_MEANINGS = {
    400: "The request cannot be served as written",
    401: "The API key is missing or wrong",
    403: "The API key may not use this model",
    404: "The fleet has no such model",
    408: "The body did not arrive in time",
    413: "The body is too large",
    415: "The body is not sent as JSON",
    429: "The model's queue is full, or the client is over a limit",
    500: "The model failed on this request",
    503: "The model is not available",
    504: "The deadline passed",
}
_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
}
OPTIONAL_KEY: dict[str, Any] = {"security": [*({name: []} for name in _KEY_SCHEMES), {}]}
"""The `openapi_extra` of a public route that tells more to the holder of a key."""


class DetailError(BaseModel):
    detail: str


class OpenAICause(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(BaseModel):
    error: OpenAICause


def _documented(envelope: type[BaseModel], meanings: Mapping[Any, str]) -> dict[int | str, Any]:
    return {status: {"model": envelope, "description": text} for status, text in meanings.items()}


# FastAPI adds its 422, unless there is a `default`.
DETAIL_ERRORS = _documented(DetailError, _MEANINGS)
OPENAI_ERRORS = _documented(OpenAIError, {**_MEANINGS, "default": "Any other error"})


def example(**body: Any) -> ConfigDict:
    """A request that works as it stands, for "Try it out" at /docs."""
    return ConfigDict(json_schema_extra={"examples": [body]})


def with_security(document: dict[str, Any], public_paths: Collection[str]) -> dict[str, Any]:
    """Say how a key is sent, so that /docs can ask for one."""
    document.setdefault("components", {})["securitySchemes"] = _KEY_SCHEMES
    document["security"] = [{name: []} for name in _KEY_SCHEMES]
    for path in document["paths"].keys() & public_paths:
        for operation in document["paths"][path].values():
            operation.setdefault("security", [])
    return document
