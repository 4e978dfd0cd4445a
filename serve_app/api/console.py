"""The console's page and files. They hold no data, so need no API key: the page asks for it."""

import html
from importlib.resources import files
from pathlib import PurePath

from fastapi import HTTPException, Request, Response

from deployments.kinds import KINDS
from serve_app.http.dialect import dialect, model_for

routes = dialect("Console", public=True)

_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_FOLDER = files("serve_app") / "console"
_PAGE = (_FOLDER / "index.html").read_text("utf-8")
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
    return _page(root=".", model="")


@routes.get("/models/{name}/index", include_in_schema=False)
async def model_index(request: Request) -> Response:
    """Opens on the tab of the model's kind, with the model selected."""
    return _page(root="../..", model=model_for(request, *KINDS).name)


@routes.get("/console/{file}", include_in_schema=False)
async def static_file(file: str) -> Response:
    if file not in _FILES:
        raise HTTPException(404, "the console has no such file")
    content, media_type = _FILES[file]
    return Response(content, headers=_HEADERS, media_type=media_type)


def _page(root: str, model: str) -> Response:
    """`root` is relative, so the page works under any route prefix and behind any proxy."""
    page = _PAGE.replace("{root}", root).replace("{model}", html.escape(model))
    return Response(page, headers=_HEADERS, media_type="text/html")
