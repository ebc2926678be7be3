"""The HTTP application."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from shardline_router.api.admin import Admin
from shardline_router.api.openai.routes import OpenAi, error_body
from shardline_router.engine import Engine
from shardline_router.errors import Kind, RequestError


def application(engine: Engine) -> Starlette:
    async def ready(_: Request) -> Response:
        if reason := engine.unready:
            return JSONResponse(error_body(RequestError(Kind.UNAVAILABLE, reason)), 503)
        return Response()

    async def live(_: Request) -> Response:
        return Response()

    async def no_such_route(_: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        body = error_body(RequestError(Kind.INVALID, error.detail), error.status_code)
        return JSONResponse(body, error.status_code, error.headers)

    adapters = engine.pool.adapters
    admin = Admin(adapters).routes() if adapters.options.admin_key else []
    return Starlette(
        routes=[
            *OpenAi(engine).routes(),
            *admin,
            Route("/health", ready),
            Route("/health/live", live),
        ],
        exception_handlers={HTTPException: no_such_route},
    )
