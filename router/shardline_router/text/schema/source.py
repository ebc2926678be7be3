"""Looks things up in a schema as its author wrote it."""

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote

from shardline_router.text.schema.work import Node, UnsupportedError, Work

# The types do not overlap here: a "number" of the standard is an integer or a fraction.
KINDS = frozenset({"null", "boolean", "integer", "fraction", "string", "array", "object"})
_PYTHON_KINDS = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


def kinds_of_type(names: str | list[str]) -> frozenset[str]:
    kinds = {names} if isinstance(names, str) else set(names)
    return frozenset(kinds | {"integer", "fraction"} if "number" in kinds else kinds) & KINDS


def type_of_kinds(kinds: frozenset[str]) -> str | list[str]:
    names = sorted(kinds - {"integer", "fraction"} | {"number"} if "fraction" in kinds else kinds)
    return names[0] if len(names) == 1 else names


def kind_of_value(value: Any) -> str:
    return _PYTHON_KINDS.get(type(value)) or ("fraction" if value % 1 else "integer")


def literals(node: Node) -> dict[str, Any] | None:
    """Returns the values of `const` or `enum`, by a text that is the same for equal values."""
    values = [node["const"]] if "const" in node else node.get("enum")
    if values is None:
        return None
    return {
        json.dumps(
            int(value) if kind_of_value(value) == "integer" else value, sort_keys=True
        ): value
        for value in values
    }


class Outline(NamedTuple):
    """What holds for every value that fits a schema. It may know less than the schema says."""

    kinds: frozenset[str] = KINDS
    values: Mapping[str, Any] | None = None  # as from `literals`
    required: frozenset[str] = frozenset()
    properties: Mapping[str, Any] = {}  # the schemas as written
    closed: bool = False  # whether it has no other properties

    def excludes(self, other: "Outline") -> bool:
        """Whether their types or listed values show that no value fits both."""
        if self.values is not None and other.values is not None:
            return self.values.keys().isdisjoint(other.values)
        return not self.kinds & other.kinds


class Source:
    """One schema document. Its keywords must be checked before `outline` reads them."""

    def __init__(self, root: Mapping[str, Any], work: Work) -> None:
        self.root, self.work = root, work
        self._outlines: dict[int, tuple[Any, Outline]] = {}  # The schema keeps its id in use.

    def target(self, node: Mapping[str, Any]) -> Any:
        """Returns the schema that the node's `$ref` points to."""
        address, _, fragment = node["$ref"].partition("#")
        fragment = unquote(fragment)
        self.work.spend(characters=len(node["$ref"]))
        if fragment[:1] not in ("", "/"):
            found = self._named.get(f"#{fragment}")
        elif address:
            found = _follow(self._named.get(address.rpartition("/")[2]), fragment)
        elif (found := _follow(self.root, fragment)) is None:
            found = _follow(self._named.get(id(node)), fragment)
        if found is None:
            raise UnsupportedError(f"the `$ref` {node['$ref'][:200]!r} is not within the schema")
        return found

    @cached_property
    def _named(self) -> dict[str | int, Any]:
        """Schemas by anchor and by the end of their `$id`, and the resource around each `$ref`."""
        named: dict[str | int, Any] = {}
        pending: list[tuple[Any, Any]] = [(self.root, self.root)]
        while pending:
            value, resource = pending.pop()
            self.work.read(0)
            if isinstance(value, list):
                pending += ((item, resource) for item in value)
            elif isinstance(value, Mapping):
                if isinstance(name := value.get("$id", value.get("id")), str):
                    named[name.rstrip("#").rpartition("/")[2]] = value
                    resource = resource if name.startswith("#") else value
                if isinstance(name := value.get("$anchor"), str):
                    named[f"#{name}"] = value
                named[id(value)] = resource
                pending += ((item, resource) for item in value.values())
        return named

    def conjuncts(self, schema: Any) -> Iterator[Node]:
        """Yields the schema and all that its `$ref` and `allOf` add, without null keywords."""
        pending, seen = [schema], set()
        while pending:
            node = pending.pop()
            self.work.spend()
            if isinstance(node, Mapping) and id(node) not in seen:
                seen.add(id(node))
                self.work.spend(len(node))
                yield present(node)
                pending += node.get("allOf") or ()
                if node.get("$ref") is not None:
                    pending.append(self.target(node))

    def outline(self, schema: Any) -> Outline:
        if id(schema) not in self._outlines:
            self._outlines[id(schema)] = schema, Outline()  # This ends a cycle of references.
            result = Outline(frozenset() if schema is False else KINDS)
            for node in self.conjuncts(schema):
                result = self._both(result, self._own(node))
                for key in ("anyOf", "oneOf"):
                    if node.get(key):
                        result = self._both(result, self._either(node[key]))
            if isinstance(schema, Mapping) and schema.get("nullable") is True:
                result = result._replace(kinds=result.kinds | {"null"}, values=None)
            self._outlines[id(schema)] = schema, result
        return self._outlines[id(schema)][1]

    def _own(self, node: Node) -> Outline:
        kinds, values = kinds_of_type(node["type"]) if "type" in node else KINDS, literals(node)
        if values is not None:
            self.work.spend(characters=sum(map(len, values)))
            kinds &= set(map(kind_of_value, values.values()))
        closed = node.get("additionalProperties") is False and "patternProperties" not in node
        required = frozenset(node.get("required", ()))
        return Outline(kinds, values, required, node.get("properties", {}), closed)

    def _both(self, a: Outline, b: Outline) -> Outline:
        self.work.spend(
            sum(len(x.required) + len(x.properties) + len(x.values or ()) for x in (a, b))
        )
        values = a.values if b.values is None else b.values
        if a.values and b.values:
            values = {text: value for text, value in a.values.items() if text in b.values}
        properties = {**a.properties, **b.properties}
        for name in a.properties.keys() & b.properties.keys():
            properties[name] = {"allOf": [a.properties[name], b.properties[name]]}
        required = a.required | b.required
        return Outline(a.kinds & b.kinds, values, required, properties, a.closed or b.closed)

    def _either(self, branches: list[Any]) -> Outline:
        outlines = list(map(self.outline, branches))
        self.work.spend(sum(len(each.properties) + len(each.values or ()) + 1 for each in outlines))
        values = None
        if all(each.values is not None for each in outlines):
            values = {
                text: value for each in outlines for text, value in (each.values or {}).items()
            }
        properties = {
            name: {"anyOf": [each.properties[name] for each in outlines]}
            for name in outlines[0].properties
            if all(name in each.properties for each in outlines)
        }
        kinds = frozenset(kind for each in outlines for kind in each.kinds)
        required = frozenset.intersection(*(each.required for each in outlines))
        return Outline(kinds, values, required, properties)


def present(node: Mapping[str, Any]) -> Node:
    """Leaves out what sloppy generators write for an absent keyword, and draft 3's `required`."""
    return {
        key: value
        for key, value in node.items()
        if (value is not None or key == "const")
        and not (key == "required" and isinstance(value, bool))
        and not (key == "properties" and value == [])
    }


def _follow(value: Any, pointer: str) -> Any:
    for part in pointer.split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        if isinstance(value, list) and key.isdecimal() and len(key) < 9 and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, Mapping):
            value = value.get(key)
        else:
            return None
    return value
