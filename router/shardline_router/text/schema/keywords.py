"""Checks the form of a schema's keywords, so that the later steps can rely on it."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shardline_router.text.schema.source import Source, present
from shardline_router.text.schema.work import UnsupportedError, below, refusal

MAX_DEPTH = 64
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_ONE_SCHEMA = (
    "items", "additionalItems", "unevaluatedItems", "contains", "additionalProperties",
    "unevaluatedProperties", "propertyNames", "not", "if", "then", "else",
)  # fmt: skip
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_REFUSED = ("maxContains", "$dynamicRef", "$recursiveRef")


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_type(value: Any) -> bool:
    return value in _TYPES or (isinstance(value, list) and all(name in _TYPES for name in value))


_FORMS: dict[str, tuple[Callable[[Any], bool], str]] = {
    key: (test, wanted)
    for keys, test, wanted in [
        (["type"], _is_type, f"among {', '.join(_TYPES)}"),
        (["$ref", "pattern", "format"], lambda x: isinstance(x, str), "a string"),
        (["enum", *_SCHEMA_LISTS], lambda x: isinstance(x, list), "a list"),
        (_SCHEMA_MAPS, lambda x: isinstance(x, Mapping), "an object"),
        (["required"], _is_names, "a list of names"),
        (
            ["dependentRequired"],
            lambda x: isinstance(x, Mapping) and all(map(_is_names, x.values())),
            "an object with lists of names",
        ),
        (["minimum", "maximum"], _is_number, "a number"),
        (
            ["exclusiveMinimum", "exclusiveMaximum"],
            lambda x: isinstance(x, bool) or _is_number(x),
            "a number",
        ),
        (["multipleOf"], lambda x: _is_number(x) and x != 0, "a number other than 0"),
        ([*COUNTS, "minContains"], lambda x: _is_number(x) and x >= 0 and not x % 1, "a count"),
        (["const", "uniqueItems", *_ONE_SCHEMA], lambda _: True, ""),
    ]
    for key in keys
}
# All other keywords are only notes.
ENFORCED = frozenset(_FORMS)


def check(source: Source) -> dict[int, tuple[str, str]]:
    """Checks all that the root reaches. Returns the name and the place of each `$ref`'s target,
    by the target's id."""
    targets: dict[int, tuple[str, str]] = {}
    names: set[str] = set()
    pending: list[tuple[Any, str, int]] = [(source.root, "#", 0)]
    seen: set[int] = set()
    while pending:
        schema, place, depth = pending.pop()
        source.work.read(0)
        if isinstance(schema, bool) or id(schema) in seen:
            continue
        seen.add(id(schema))
        try:
            if depth > MAX_DEPTH:
                raise UnsupportedError(f"schemas may nest only {MAX_DEPTH} deep")
            for keys, child in _children(schema, source):
                pending.append((child, below(place, *keys), depth + 1))
            if (address := schema.get("$ref")) is None:
                continue
            if id(target := source.target(schema)) not in targets:
                name = re.sub(r"[^\w.-]", "_", address.rpartition("/")[2][:64], flags=re.ASCII)
                name = "root" if target is source.root else name
                while name in names or not name:
                    name += f"_{len(names)}"
                names.add(name)
                targets[id(target)] = name, address[-300:]
                pending.append((target, address[-300:], 0))
        except UnsupportedError as error:
            raise refusal(place, str(error)) from None
    return targets


def _children(schema: Any, source: Source) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Checks one node's keywords, and yields its sub-schemas with the keys that lead to them."""
    if not isinstance(schema, Mapping):
        raise UnsupportedError("a schema must be an object, true or false")
    source.work.read(len(schema))
    for key, value in present(schema).items():
        if key in _REFUSED:
            raise UnsupportedError(f"`{key}` is not supported")
        if key not in _FORMS:
            continue
        test, wanted = _FORMS[key]
        if not test(value):
            raise UnsupportedError(f"`{key}` must be {wanted}, not {repr(value)[:60]}")
        if key in _SCHEMA_LISTS or (key == "items" and isinstance(value, list)):
            yield from (((key, index), child) for index, child in enumerate(value))
        elif key in _SCHEMA_MAPS:
            for name, child in value.items():
                source.work.read(len(name))
                if not (key == "dependencies" and _is_names(child)):
                    yield (key, name), child
        elif key in _ONE_SCHEMA:
            yield (key,), value
        else:
            source.work.read(len(repr(value)))
