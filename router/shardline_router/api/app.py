"""Assembles the HTTP application: the OpenAI and TGI routes, metrics, docs and the playground."""

import functools
import threading
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from shardline_router.api.http import openapi
from shardline_router.api.http.endpoint import Endpoint, with_direct_bodies
from shardline_router.api.openai.admin import AdminRoutes
from shardline_router.api.openai.routes import OpenAiRoutes, error_body
from shardline_router.api.options import ApiOptions
from shardline_router.api.tgi.routes import TgiRoutes
from shardline_router.core.errors import ErrorKind, RequestError
from shardline_router.engine.engine import Engine

_PAGES = files(__package__) / "pages"
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
}
_FILES = {
    "/playground": ("playground.html", "text/html"),
    "/playground.js": ("playground.js", "text/javascript"),
    "/style.css": ("style.css", "text/css"),
}


def application(engine: Engine, options: ApiOptions, keys: Mapping[str, bytes]) -> ASGIApp:
    openai = OpenAiRoutes(engine)
    operations = openai.operations() + TgiRoutes(engine, options, openai).operations()
    operations += AdminRoutes(engine).operations() if keys["admin"] else []

    building = threading.Lock()  # Without it, concurrent first callers would each build the docs.

    @functools.cache
    def document() -> dict[str, Any]:
        return openapi.document(operations, bool(options.key))

    @functools.cache
    def docs_page() -> str:
        source = (_PAGES / "docs.html").read_text("utf-8")
        return jinja2.Environment(autoescape=True).from_string(source).render(document())

    @functools.cache
    def document_json() -> bytes:
        return to_json(document())

    # These three are slow or read files. They are not async, so Starlette runs them in a thread.
    def spec(_: Request) -> Response:
        with building:
            return Response(document_json(), media_type="application/json")

    def docs(_: Request) -> Response:
        with building:
            return Response(docs_page(), 200, _PAGE_HEADERS, "text/html")

    def file(name: str, kind: str, _: Request) -> Response:
        return Response((_PAGES / name).read_bytes(), 200, _PAGE_HEADERS, kind)

    async def metrics(_: Request) -> Response:
        text = await engine.telemetry.metrics.scrape()
        return Response(text, media_type="text/plain; version=0.0.4")

    async def live(_: Request) -> Response:
        reason = engine.pool.needs_restart
        return JSONResponse({"reason": reason}, 503) if reason else Response()

    async def no_such_route(_: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        body = error_body(RequestError(ErrorKind.INVALID, error.detail), error.status_code)
        return JSONResponse(body, error.status_code, error.headers)

    app: ASGIApp = Starlette(
        routes=[
            *(
                Route(
                    operation.path,
                    Endpoint(operation, options, keys, engine),
                    methods=[operation.method],
                )
                for operation in operations
            ),
            Route("/health/live", live),
            Route("/metrics", metrics),
            Route("/openapi.json", spec),
            Route("/api-doc/openapi.json", spec),  # where TGI has it
            Route("/docs", docs),
            *(Route(path, functools.partial(file, *entry)) for path, entry in _FILES.items()),
        ],
        exception_handlers={HTTPException: no_such_route},
    )
    if origins := options.cors_origins:
        app = CORSMiddleware(app, origins, ["GET", "POST"], ["*"], expose_headers=["*"])
    return with_direct_bodies(app)
