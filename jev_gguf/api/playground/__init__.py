"""The pages at `/` and `/docs`. They use only relative URLs, so they work offline and under any path prefix."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, RedirectResponse, Response

# Media types are explicit because Windows reads them from the registry, where .js is often text/plain.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_ASSET_DIRECTORIES = (Path(__file__).with_name("static"), Path(str(files("fastapi_swagger.resources"))))
_ASSETS = {
    path.name: path for directory in _ASSET_DIRECTORIES for path in directory.iterdir() if path.suffix in _MEDIA_TYPES
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob:; media-src blob:; base-uri 'none'; form-action 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"])
async def get_index_page() -> FileResponse:
    return await get_asset("index.html")


@router.get("/docs")
async def get_docs_page() -> Response:
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="jev-gguf",
        swagger_js_url="playground/swagger-ui-bundle.js",
        swagger_css_url="playground/swagger-ui.css",
        swagger_favicon_url="playground/icon.svg",
        # By default, Swagger UI may send the document's URL to a validator at swagger.io.
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True, "defaultModelsExpandDepth": 0},
    )


@router.get("/docs/")
async def redirect_to_docs() -> Response:
    return RedirectResponse("../docs")


@router.get("/playground/{name}")
async def get_asset(name: str) -> FileResponse:
    if name not in _ASSETS:
        raise HTTPException(404, "the playground has no such file")
    return FileResponse(_ASSETS[name], media_type=_MEDIA_TYPES[_ASSETS[name].suffix], headers=_HEADERS)
