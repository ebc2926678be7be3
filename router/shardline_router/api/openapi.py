"""The OpenAPI document, from the operations themselves."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter

from shardline_router.api.http import Operation


def document(operations: Sequence[Operation], keyed: bool) -> dict[str, Any]:
    def event(own: Operation) -> Any:
        return own.event and own.event | own.dialect.error_shape

    shapes = {
        shape
        for own in operations
        for shape in (own.body, own.reply, event(own), own.dialect.error_shape)
        if shape
    }
    found, definitions = TypeAdapter.json_schemas(
        [(shape, "validation", TypeAdapter(shape)) for shape in sorted(shapes, key=str)],
        ref_template="#/components/schemas/{model}",
    )

    def content(**kinds: Any) -> dict[str, Any]:
        types = {"json": "application/json", "events": "text/event-stream"}
        return {
            types[kind]: {"schema": found[shape, "validation"]}
            for kind, shape in kinds.items()
            if shape
        }

    paths: dict[str, dict[str, Any]] = {}
    for own in operations:
        answer = {"description": "A stream has one of these in each event." if own.event else "OK"}
        entry: dict[str, Any] = {
            "summary": own.summary,
            "tags": [own.dialect.name],
            "responses": {
                "200": answer | {"content": content(json=own.reply, events=event(own))},
                "default": {
                    "description": "An error.",
                    "content": content(json=own.dialect.error_shape),
                },
            },
        }
        if own.body:
            entry["requestBody"] = {"required": True, "content": content(json=own.body)}
        if own.key == "admin" or (own.key and keyed):
            entry["security"] = [{"key": []}]
        paths.setdefault(own.path, {})[own.method.lower()] = entry
    return {
        "openapi": "3.1.0",
        "info": {"title": "Shardline", "version": version("shardline")},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
