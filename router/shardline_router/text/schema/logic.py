"""Expresses `not` and `oneOf` with the keywords that llguidance has.

These functions read schemas as their author wrote them. One that was already narrowed would not
tell which values to stay away from.
"""

import contextlib
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from shardline_router.text.schema import patterns
from shardline_router.text.schema.keywords import ENFORCED
from shardline_router.text.schema.source import (
    KINDS,
    Outline,
    Source,
    kind_of_value,
    kinds_of_type,
    literals,
    present,
    type_of_kinds,
)
from shardline_router.text.schema.work import Node, UnsupportedError

_MAX_COMPARED_BRANCHES = 16  # Comparing each pair takes quadratic time.
_ZOD_ANYTHING = "#/definitions/OpenAiAnyType"  # zod-to-json-schema writes this in place of `{}`.

# For each limit: the type that it applies to, the opposite limit, and the step to that one's value.
_OPPOSITES = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}


def negate(schema: Any, source: Source) -> Any:
    """Returns a schema for values that do not fit this one. It may miss some of them."""
    source.work.spend()
    if isinstance(schema, bool):
        return not schema
    if schema.get("$ref") == _ZOD_ANYTHING:
        return False
    options: list[Any] = []
    for key, value in present(schema).items():
        if key == "not":
            options.append(value)
        elif key == "$ref":
            options.append(negate(source.target(schema), source))
        elif key == "allOf":
            options += (negate(part, source) for part in value)
        elif key == "anyOf":
            options.append({"allOf": [negate(branch, source) for branch in value]})
        elif key == "type":
            options.append(_other_kinds(kinds_of_type(value)))
        elif key in ("const", "enum"):
            source.work.spend(len(repr(value)))
            options += _other_values(list((literals({key: value}) or {}).values()))
        elif key == "required":
            source.work.spend(len(value))
            options += ({"type": "object", "properties": {name: False}} for name in value)
        elif key == "properties":
            options += (
                {"type": "object", "required": [name], "properties": {name: negate(child, source)}}
                for name, child in value.items()
            )
        elif key in _OPPOSITES and not isinstance(value, bool):
            type, opposite, step = _OPPOSITES[key]
            if not step or value + step >= 0:
                options.append({"type": type, opposite: value + step})
        elif key in ENFORCED:
            raise UnsupportedError(f"`{key}` is not supported within `not` or `if`")
    return {"anyOf": options}


def exclusions(branches: list[Any], source: Source) -> list[list[Any]]:
    """Returns what each branch of a `oneOf` must also fit, so that its values fit no other one."""
    outlines = list(map(source.outline, branches))
    if (tag := _tag(outlines, source)) is not None:
        return [
            [{"required": [tag]}] if "object" in each.kinds and tag not in each.required else []
            for each in outlines
        ]
    added: list[list[Any]] = [[] for _ in branches]
    if len(branches) > _MAX_COMPARED_BRANCHES:
        return added
    for index, own in enumerate(outlines):
        for other_index, other in enumerate(outlines):
            source.work.spend(1 + len(own.values or ()) // 16)
            if index == other_index or own.excludes(other):
                continue
            if "object" in own.kinds & other.kinds and (other.required or other.properties):
                added[index] += _other_object(own, other, source)
            elif "fraction" not in own.kinds - other.kinds:  # It would lose all its numbers.
                with contextlib.suppress(UnsupportedError):
                    added[index].append(negate(branches[other_index], source))
    return added


def _tag(outlines: list[Outline], source: Source) -> str | None:
    """Finds a property whose listed values tell the branches apart, if their types do the rest."""
    objects = [each for each in outlines if "object" in each.kinds]
    others = [kind for each in outlines if "object" not in each.kinds for kind in each.kinds]
    if len(objects) < 2 or len(others) > len(set(others)):
        return None
    for name in objects[0].properties:
        seen: set[str] = set()
        for each in objects:
            values = source.outline(each.properties.get(name, True)).values
            source.work.spend(1 + len(values or ()))
            if values is None or not seen.isdisjoint(values):
                break
            seen.update(values)
        else:
            return name
    return None


def _other_object(own: Outline, other: Outline, source: Source) -> list[Node]:
    """Returns what keeps an object of one branch out of another, if anything is needed or known."""
    source.work.spend(len(own.properties) + len(own.required) + len(other.required))
    telling = [
        name
        for name, schema in own.properties.items()
        if source.outline(schema).excludes(
            source.outline(other.properties.get(name, not other.closed))
        )
    ]
    missing = sorted(other.required - own.required, key=lambda name: (name in own.properties, name))
    unlisted = bool(missing) and missing[0] not in own.properties
    if any(name in own.required or name in other.required for name in telling):
        return []
    if unlisted and own.closed:
        return []
    if missing and (unlisted or not telling):
        only_objects = {"type": "object"} if own.kinds == other.kinds == KINDS else {}
        return [only_objects | {"properties": {missing[0]: False}}]
    return [{"required": telling[:1]}] if telling else []


def _other_kinds(kinds: frozenset[str]) -> Node:
    # No keyword asks for a fraction, so there are no numbers where integers are ruled out.
    return {"type": type_of_kinds(KINDS - kinds - ({"fraction"} if "integer" in kinds else set()))}


def _other_values(values: list[Any]) -> list[Node]:
    options = [_other_kinds(frozenset(map(kind_of_value, values)) | {"integer"})]
    if strings := [value for value in values if isinstance(value, str)]:
        options.append({"type": "string", "pattern": patterns.none_of(strings)})
    if len(booleans := [value for value in values if isinstance(value, bool)]) == 1:
        options.append({"const": not booleans[0]})
    numbers = sorted(value for value in values if type(value) in (int, float))
    for low, high in pairwise([None, *numbers, None]):
        options.append({"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high})
    return options


def dependencies(node: Mapping[str, Any]) -> list[Node]:
    """Returns a union for each property that, where it is present, demands something more."""
    return [
        {
            "anyOf": [
                {"properties": {name: False}},
                {"required": [name, *demand]}
                if isinstance(demand, list)
                else {"required": [name], "allOf": [demand]},
            ]
        }
        for key in ("dependentRequired", "dependentSchemas", "dependencies")
        for name, demand in node.get(key, {}).items()
    ]
