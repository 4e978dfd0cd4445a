"""The OpenAPI document, and the page that shows it."""

from fastapi import Request, Response
from fastapi.openapi.docs import get_swagger_ui_html

from serve_app.http.dialect import dialect
from serve_app.http.errors import Json

routes = dialect("Docs")  # FastAPI's own would not ask for the API key


@routes.get("/openapi.json", include_in_schema=False)
async def openapi(request: Request) -> Json:
    return Json(request.app.openapi())


@routes.get("/docs", include_in_schema=False)
async def docs() -> Response:
    return get_swagger_ui_html(openapi_url="openapi.json", title="Fleetserve")
