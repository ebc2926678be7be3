"""The OpenAPI document, from the operations themselves."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter

from shardline_router.api.http.endpoint import Operation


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

    def content(json: Any, events: Any = None) -> dict[str, Any]:
        types = {"application/json": {"schema": found[json, "validation"]}} if json else {}
        if events:
            data = {"type": "string", "contentMediaType": "application/json"}
            fields = {"data": data | {"contentSchema": found[events, "validation"]}}
            types["text/event-stream"] = {"schema": {"type": "object", "properties": fields}}
        return types

    paths: dict[str, dict[str, Any]] = {}
    for own in operations:
        entry: dict[str, Any] = {
            "summary": own.summary,
            "tags": [own.dialect.name],
            "responses": {
                "200": {"description": "OK", "content": content(json=own.reply, events=event(own))},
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
