"""The console's page and files. They hold no data, so need no API key: the page asks for it."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import HTTPException, Request, Response

from deployments.errors import FleetError, UnknownModel
from deployments.protocol.kinds import KINDS
from serve_app.http.dialect import dialect, model_for
from serve_app.http.limits import MAX_DOCUMENTS
from serve_app.http.vectors import MAX_TEXTS
from serve_app.routing.clients import current_caller

routes = dialect("Console", public=True)

_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_FOLDER = files("serve_app") / "console"
_PAGE = (
    (_FOLDER / "index.html")
    .read_text("utf-8")
    .replace("{max_documents}", str(MAX_DOCUMENTS))
    .replace("{max_others}", str(MAX_TEXTS - 1))
)
_FILES = {
    file.name: (file.read_bytes(), media_type)
    for file in _FOLDER.iterdir()
    if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
}
_HEADERS = {
    # With trusted types required and none defined, the browser refuses to parse text as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@routes.get("/index", include_in_schema=False)
async def index() -> Response:
    return _page(root=".")


@routes.get("/models/{name}/index", include_in_schema=False)
async def model_index(request: Request) -> Response:
    """The page reads the name from its URL, and says what is wrong with the model, if anything.

    Without a key it is the same for every name, so it tells nobody which models there are.
    """
    status = 200
    if current_caller().is_known:
        try:
            model_for(request, *KINDS)
        except FleetError as error:
            status = 404 if isinstance(error, UnknownModel) else 200
    return _page(root="../..", status=status)


@routes.get("/console/{file}", include_in_schema=False)
async def static_file(file: str) -> Response:
    if file not in _FILES:
        raise HTTPException(404, "the console has no such file")
    content, media_type = _FILES[file]
    return Response(content, headers=_HEADERS, media_type=media_type)


def _page(root: str, status: int = 200) -> Response:
    """`root` is relative, so the page works under any route prefix and behind any proxy."""
    return Response(_PAGE.replace("{root}", root), status, _HEADERS, "text/html")
