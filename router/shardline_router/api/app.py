"""Assembles the HTTP application: every API's routes, metrics, docs and the playground."""

import functools
import threading
from importlib.resources import files
from typing import Any

import jinja2
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Scope

from shardline_router.api.auth import Keys
from shardline_router.api.embeddings.routes import EmbeddingRoutes
from shardline_router.api.http import openapi
from shardline_router.api.http.endpoint import Endpoint, with_direct_bodies
from shardline_router.api.messages.routes import MessagesRoutes
from shardline_router.api.openai.admin import AdminRoutes
from shardline_router.api.openai.routes import OpenAiRoutes, error_body
from shardline_router.api.options import ApiOptions
from shardline_router.api.responses.routes import ResponsesRoutes
from shardline_router.api.tgi.routes import TgiRoutes
from shardline_router.core.errors import ErrorKind, RequestError
from shardline_router.engine.models import Models

_PAGES = files(__package__) / "pages"
_PAGE_HEADERS = {
    # The last rule makes the browser refuse any string that a script would turn into HTML.
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; "
    "base-uri 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # A link that a model writes must not cause a look-up.
}
_FILES = {
    "/playground": ("playground.html", "text/html"),
    "/style.css": ("style.css", "text/css"),
    **{
        f"/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("playground", "server", "transcript", "markdown", "images")
    },
}


class _BrowserRoute(Route):
    """Matches only a request that asks for HTML by name, as a browser's address bar does."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, found = super().matches(scope)
        if match is Match.FULL and "text/html" in Headers(scope=scope).get("accept", ""):
            return match, found
        return Match.NONE, {}


def application(models: Models, options: ApiOptions, keys: Keys) -> ASGIApp:
    openai = OpenAiRoutes(models, options)
    operations = openai.operations() + TgiRoutes(models, options, openai).operations()
    operations += ResponsesRoutes(models, options, keys).operations()
    operations += MessagesRoutes(models, options).operations()
    operations += EmbeddingRoutes(models, options).operations()
    operations += AdminRoutes(models).operations() if options.admin_key else []

    building = threading.Lock()  # Without it, concurrent first callers would each build the docs.

    @functools.cache
    def document() -> dict[str, Any]:
        return openapi.document(operations, options.requires_key)

    @functools.cache
    def docs_page() -> str:
        source = (_PAGES / "docs.html").read_text("utf-8")
        return jinja2.Environment(autoescape=True).from_string(source).render(document())

    @functools.cache
    def document_json() -> bytes:
        return to_json(document())

    # These four are slow or read files. They are not async, so Starlette runs them in a thread.
    def spec(_: Request) -> Response:
        with building:
            return Response(document_json(), media_type="application/json")

    def docs(_: Request) -> Response:
        with building:
            return Response(docs_page(), 200, _PAGE_HEADERS, "text/html")

    def file(name: str, kind: str, _: Request) -> Response:
        return Response((_PAGES / name).read_bytes(), 200, _PAGE_HEADERS, kind)

    def home(request: Request) -> Response:
        page = file(*_FILES["/playground"], request)
        # `GET /` is also TGI's health check, and some probes ask for HTML. Browsers show a 503 too.
        page.status_code = 503 if models.unready else 200
        page.headers["vary"] = "accept"
        return page

    async def metrics(request: Request) -> Response:
        text = await models.telemetry.exporter.scrape()
        if keys.may_see_usage(request.headers):
            text += await models.telemetry.usage.scrape()
        return Response(text, media_type="text/plain; version=0.0.4")

    async def live(_: Request) -> Response:
        reason = models.needs_restart
        return JSONResponse({"reason": reason}, 503) if reason else Response()

    async def no_such_route(_: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        body = error_body(RequestError(ErrorKind.INVALID, error.detail), error.status_code)
        return JSONResponse(body, error.status_code, error.headers)

    app: ASGIApp = Starlette(
        routes=[
            _BrowserRoute("/", home),
            *(
                Route(
                    operation.path,
                    Endpoint(operation, options, keys, models),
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
        app = CORSMiddleware(app, origins, ["GET", "POST", "DELETE"], ["*"], expose_headers=["*"])
    return with_direct_bodies(app)
