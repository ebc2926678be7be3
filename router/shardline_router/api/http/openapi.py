"""Builds the OpenAPI document from the routes' `Operation`s."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter
from starlette.routing import compile_path

from shardline_router.api.http.endpoint import Operation


def document(operations: Sequence[Operation], has_api_key: bool) -> dict[str, Any]:
    def event_schema(operation: Operation) -> Any:
        """A stream's events may also be errors."""
        return (
            operation.event_schema and operation.event_schema | operation.error_format.error_schema
        )

    schemas = {
        schema
        for operation in operations
        for schema in (
            operation.body_schema,
            operation.response_schema,
            event_schema(operation),
            operation.error_format.error_schema,
        )
        if schema
    }
    found, definitions = TypeAdapter.json_schemas(
        [(schema, "validation", TypeAdapter(schema)) for schema in sorted(schemas, key=str)],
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
    for operation in operations:
        entry: dict[str, Any] = {
            "summary": operation.summary,
            "tags": [operation.error_format.name],
            "responses": {
                "200": {
                    "description": "OK",
                    "content": content(
                        json=operation.response_schema, events=event_schema(operation)
                    ),
                },
                "default": {
                    "description": "An error.",
                    "content": content(json=operation.error_format.error_schema),
                },
            },
        }
        _, path, path_parameters = compile_path(operation.path)
        text = {"schema": {"type": "string"}}
        parameters = [
            *({"name": name, "in": "path", "required": True} | text for name in path_parameters),
            *(
                {"name": name, "in": "query", "description": description} | text
                for name, description in operation.query.items()
            ),
        ]
        if parameters:
            entry["parameters"] = parameters
        if operation.body_schema:
            entry["requestBody"] = {
                "required": True,
                "content": content(json=operation.body_schema),
            }
        if operation.key == "admin" or (operation.key and has_api_key):
            entry["security"] = [{"key": []}, {"x-api-key": []}]
        paths.setdefault(path, {})[operation.method.lower()] = entry
    return {
        "openapi": "3.1.0",
        "info": {"title": "Shardline", "version": version("shardline")},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }
