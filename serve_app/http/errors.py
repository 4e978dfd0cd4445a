"""Turns any exception into a Problem, which each dialect then formats in its own envelope."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from deployments import errors
from serve_app.routing.clients import Forbidden, RateLimited, current_caller

logger = logging.getLogger("ray.serve")  # its records carry the request id

_STATUSES: dict[type[Exception], int] = {
    errors.UnknownModel: 404,
    errors.TooLarge: 413,
    errors.InvalidRequest: 400,
    Forbidden: 403,
    errors.Overloaded: 429,
    errors.EngineFailure: 500,
    errors.Unavailable: 503,
    errors.DeadlineExceeded: 504,
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}
MAX_VIOLATIONS = 10
# pydantic puts the name of a union's member, such as `list[str]`, among the keys of a location.
_UNION_MEMBER = re.compile(r"str|int|bool|constrained-\w+|[A-Z]\w+|.*\[.*")


class Json(JSONResponse):
    """ASCII only: a known client decodes each network chunk alone."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, allow_nan=False, separators=(",", ":")).encode()


@dataclass(frozen=True)
class Problem:
    status: int
    message: str
    field: str | None = None
    code: str | None = None
    violations: Sequence[Mapping[str, Any]] = ()  # of the schema, in FastAPI's form
    retry_after_s: int | None = None

    def response(self, body: Any, status: int | None = None) -> Json:
        response = Json(body, status or self.status, _HEADERS.get(status or self.status))
        if self.retry_after_s:
            response.headers["Retry-After"] = str(self.retry_after_s)
        return response


def to_problem(error: Exception) -> Problem:
    current_caller().failed = True
    if isinstance(error, RequestValidationError):
        violations = [
            {
                "loc": each["loc"],
                "msg": each["msg"].removeprefix("Value error, "),
                "type": each["type"],
            }
            for each in error.errors()[:MAX_VIOLATIONS]
        ]
        # Of the alternatives in a union, the one that matched furthest says most.
        worst = max(violations, key=lambda v: (len(v["loc"]), not v["type"].endswith("_type")))
        keys = [str(key) for key in worst["loc"][1:]]
        field = ".".join(key for key in keys if not _UNION_MEMBER.fullmatch(key)) or None
        return Problem(422, f"{field or 'body'}: {worst['msg']}", field, violations=violations)
    if isinstance(error, HTTPException):
        return Problem(error.status_code, error.detail)
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), None)
    if status is None:
        logger.error("A request failed", exc_info=error)
        return Problem(
            500, "internal error; the server's log has the cause under this request's id"
        )
    if isinstance(error, errors.InvalidRequest):
        named = f"{error.field}: {error}" if error.field else str(error)
        return Problem(status, named, error.field, error.code)
    retry_after_s = error.retry_after_s if isinstance(error, RateLimited) else None
    return Problem(status, str(error), retry_after_s=retry_after_s)


def detail_error(problem: Problem) -> Json:
    """The envelope of the routes that have no other: FastAPI's."""
    return problem.response({"detail": problem.violations or problem.message})


def openai_error(problem: Problem) -> Json:
    return problem.response(openai_envelope(problem), 400 if problem.status == 422 else None)


def openai_envelope(problem: Problem) -> dict[str, Any]:
    kind = "server_error" if problem.status >= 500 else "invalid_request_error"
    code = problem.code or {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(problem.status)
    return {
        "error": {
            "message": problem.message,
            "type": "rate_limit_error" if problem.status == 429 else kind,
            "param": problem.field,
            "code": code,
        }
    }
