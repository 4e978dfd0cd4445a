"""The OpenAPI document, and Swagger UI from files of our own host.

They say nothing of a fleet's models, so need no API key. The page's Authorize button takes one.
"""

from importlib.resources import files

from fastapi import HTTPException, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse

from serve_app.http.dialect import dialect
from serve_app.http.errors import Json

routes = dialect("Docs", public=True)

_SCRIPT, _STYLE = "swagger-ui-bundle.js", "swagger-ui.css"


@routes.get("/openapi.json", include_in_schema=False)
async def openapi(request: Request) -> Json:
    return Json(request.app.openapi())


@routes.get("/docs", include_in_schema=False)
async def docs() -> Response:
    """Its URLs are relative, so it works under any route prefix."""
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="Fleetserve",
        swagger_js_url=f"docs/{_SCRIPT}",
        swagger_css_url=f"docs/{_STYLE}",
        swagger_favicon_url="console/icon.svg",
    )


@routes.get("/docs/{file}", include_in_schema=False)
async def swagger_file(file: str) -> Response:
    if file not in (_SCRIPT, _STYLE):
        raise HTTPException(404, "the docs page has no such file")
    return FileResponse(str(files("fastapi_offline") / "static" / file))
