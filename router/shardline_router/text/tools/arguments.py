"""Reads a tool's schema one argument at a time, for the shapes whose arguments are not JSON."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from shardline_router.core.errors import excerpt, invalid

# These keywords do not restrict a value.
_ANNOTATIONS = {"type", "description", "title", "default", "examples", "$schema", "$comment"}
_ANNOTATIONS |= {"$defs", "definitions", "deprecated", "x-guidance"}
_OBJECT_KEYWORDS = _ANNOTATIONS | {"properties", "required", "additionalProperties"}
_MAX_OPTIONS = 256
_JSON_TYPES = {"string", "number", "integer", "boolean", "null", "array", "object"}


class Schema:
    """Any part of a tool's schema. It need not be valid, as a parser reads it unchecked."""

    def __init__(self, value: Any, root: Mapping[str, Any] | None = None) -> None:
        self.keywords: Mapping[str, Any] = value if isinstance(value, Mapping) else {}
        self.root = self.keywords if root is None else root
        self.impossible = value is False

    @property
    def alone(self) -> dict[str, Any]:
        """A whole schema for this part, with the definitions that it may refer to."""
        return {key: self.root[key] for key in self.root.keys() & {"$defs"}} | dict(self.keywords)

    @property
    def restrictions(self) -> set[str]:
        return self.keywords.keys() - _ANNOTATIONS

    def part(self, keyword: str) -> "Schema":
        return Schema(self.keywords.get(keyword), self.root)

    def options(self) -> list["Schema"]:
        """Follows references, and splits unions and lists of types. A value fits any of these."""
        found: list[Schema] = []
        waiting = [self]
        for _ in range(_MAX_OPTIONS):  # The limit also ends references that go in a circle.
            if not waiting:
                return found
            if len(waiting) >= _MAX_OPTIONS:
                break
            schema = waiting.pop()
            if (inner := schema._alternatives()) is None:
                found.append(schema)
            else:
                waiting += [Schema(value, self.root) for value in reversed(inner)]
        return [self]

    def _alternatives(self) -> list[Any] | None:
        keywords, restrictions = self.keywords, self.restrictions
        if isinstance(types := keywords.get("type"), list):
            return [{**keywords, "type": name} for name in types[:_MAX_OPTIONS]]
        if restrictions == {"$ref"} and isinstance(reference := keywords["$ref"], str):
            return [target] if (target := self._follow(reference)) else None
        if restrictions in ({"anyOf"}, {"oneOf"}, {"allOf"}):
            (keyword,) = restrictions
            members = keywords[keyword]
            if isinstance(members, list) and (keyword != "allOf" or len(members) == 1):
                typed = {"type": keywords["type"]} if "type" in keywords else {}
                return [typed | m if isinstance(m, dict) else m for m in members[:_MAX_OPTIONS]]
        return None

    def _follow(self, reference: str) -> Mapping[str, Any]:
        target: Any = self.root
        for key in reference.split("/")[1:]:
            if isinstance(target, list):
                target = {str(at): member for at, member in enumerate(target[:_MAX_OPTIONS])}
            if not (target := Schema(target).keywords.get(key)):
                break
        return Schema(target).keywords

    @property
    def choices(self) -> list[Any] | None:
        """The values of `enum` or `const`."""
        if "const" in self.keywords:
            return [self.keywords["const"]]
        return listed if isinstance(listed := self.keywords.get("enum"), list) else None

    @property
    def type(self) -> str | None:
        if isinstance(name := self.keywords.get("type"), str) and name in _JSON_TYPES:
            return name
        return "string" if self.choices and all(isinstance(c, str) for c in self.choices) else None

    @property
    def is_any_string(self) -> bool:
        return self.type == "string" and not self.restrictions

    @property
    def string_choices(self) -> list[str]:
        """Empty unless the value is one of some strings, and nothing else restricts it."""
        if self.type != "string" or len(self.restrictions) != 1:
            return []
        return [choice for choice in self.choices or () if isinstance(choice, str)]

    @property
    def is_plain_object(self) -> bool:
        return self.type == "object" and self.keywords.keys() <= _OBJECT_KEYWORDS

    def value_of(self, key: str) -> "Schema":
        """The schema of one key's value: a union, if several parts of this schema list the key."""
        listed, others = self._members
        found = (
            [properties[key] for properties in listed if key in properties] or others[:1] or [{}]
        )
        return Schema({"anyOf": found} if len(found) > 1 else found[0], self.root)

    @cached_property
    def _members(self) -> tuple[list[Mapping[str, Any]], list[Any]]:
        """The `properties` and `additionalProperties` of this schema and all that it combines."""
        parts = [self.keywords]
        for part in parts:  # It grows, up to the limit.
            inner = [self._follow(part["$ref"])] if isinstance(part.get("$ref"), str) else []
            for keyword in ("allOf", "anyOf", "oneOf"):
                if isinstance(members := part.get(keyword), list):
                    inner += members[:_MAX_OPTIONS]
            parts += [Schema(value).keywords for value in inner[: _MAX_OPTIONS - len(parts)]]
        others = [part["additionalProperties"] for part in parts if "additionalProperties" in part]
        return [Schema(part.get("properties")).keywords for part in parts], others

    def properties(self, sort: bool) -> list[tuple[str, "Schema", bool]]:
        """Each key of a plain object, with its schema and whether it is required."""
        required = self.keywords.get("required")
        required = list(map(str, required)) if isinstance(required, list) else []
        keys, needed = dict.fromkeys([*self.part("properties").keywords, *required]), set(required)
        found = [(key, self.value_of(key), key in needed) for key in keys]
        if sort:
            found.sort(key=lambda entry: entry[0].lower())
        return [entry for entry in found if entry[2] or not entry[1].impossible]

    def plain_objects(self) -> list["Schema"]:
        """The options for a tool's arguments. Raises `RequestError` if one is not plain."""
        options = self.options()
        for option in options:
            if extra := option.keywords.keys() - _OBJECT_KEYWORDS:
                raise invalid(
                    "tools",
                    f"cannot be enforced in this model's format with {excerpt(min(extra))} at the "
                    "top of a tool's schema; move it into a property",
                )
        return options
