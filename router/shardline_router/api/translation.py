"""Helpers that every API uses to turn its input into a `Request`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from shardline_router.core.errors import ErrorKind, RequestError, invalid
from shardline_router.core.parsing import load_json
from shardline_router.core.request import Constraint
from shardline_router.runtime.workers import BYTES_PER_UNIT
from shardline_router.telemetry.calls import Call

T = TypeVar("T")

_FILTERS = {"top_k", "top_p", "min_p", "typical_p"}


def json_object(text: str | bytes, field: str | None = None) -> dict[str, Any]:
    """Parses JSON that must be an object. Errors name `field`, or the body if there is none."""
    subject = "" if field else "the body "
    try:
        data = load_json(text)
    except ValueError as error:
        raise RequestError(
            ErrorKind.INVALID, f"{subject}is not valid JSON: {error}", field
        ) from None
    if not isinstance(data, dict):
        raise RequestError(ErrorKind.INVALID, f"{subject}must be a JSON object", field)
    return data


def error_message(error: RequestError) -> str:
    """LiteLLM and LangChain recognize a prompt that is too long by these words."""
    if error.context_overflow:
        return f"{error} (context_length_exceeded: the prompt is too long)"
    return str(error)


async def run_request_work(call: Call, work: Callable[[], T]) -> T:
    """Runs work whose time grows with the request's size: on a thread if the request is large."""
    return await call.allowance.run(call.request_bytes // BYTES_PER_UNIT, work)


def schema_constraint(schema: Any, field: str) -> Constraint:
    if isinstance(schema, str):
        schema = json_object(schema, field)
    if not isinstance(schema, dict):
        raise invalid(field, "needs a JSON schema, as an object")
    return Constraint("json_schema", schema)


def sampling_settings(defaults: Mapping[str, float], **given: Any) -> dict[str, Any]:
    """Applies the sampling rules of the /v1 routes, and returns keywords for `Request`.

    `defaults` is `Engine.sampling_defaults`. `given` has the caller's values by `Request`'s field
    names, with None for those that are unset. Any field may be among them.
    """
    given = {name: value for name, value in given.items() if value is not None}
    settings: dict[str, Any] = {**defaults, **given}
    if defaults.get("temperature") == 0 and "temperature" not in given and _FILTERS & given.keys():
        del settings["temperature"]  # The checkpoint is greedy, but the caller means to sample.
    if settings.get("seed") == -1:
        del settings["seed"]
    if settings.get("top_k") == -1:
        settings["top_k"] = 0
    if settings.get("top_p") == 0:  # The smallest nucleus is the likeliest token alone.
        settings |= {"top_p": 1.0, "top_k": 1}
    return settings
