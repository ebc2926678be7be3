"""Replaces each keyword that llguidance lacks, one sub-schema at a time."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from shardline_router.text.schema import keywords, logic, patterns
from shardline_router.text.schema.source import Source, present
from shardline_router.text.schema.work import Node, Schema, UnsupportedError, below, refusal

_COPIED = ("type", "const", "enum", "required", "multipleOf")
# llguidance's bounds are 64-bit integers, and it nests a group for each decimal place.
_LARGEST, _SMALLEST = 9 * 10**18, 1e-30
_UNREACHABLE_COUNT = 1 << 24  # No reply is this long.
_MAX_ITEMS = 30_000  # llguidance nests a rule for each item, up to the limit.
_MAX_UNIQUE_VALUES = 4  # They make 65 different lists.


class Rewriter:
    """Its results say much with `allOf`, and their `$ref`s are names in `definitions`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._targets = keywords.check(source)
        self._pending: list[Any] = []
        self.definitions: dict[str, Schema] = {}

    def run(self) -> Schema:
        root = self._schema(self._source.root, "#")
        while self._pending:
            name, place = self._targets[id(target := self._pending.pop())]
            if name not in self.definitions:
                self.definitions[name] = self._schema(target, place)
        return root

    def _schema(self, schema: Any, place: str) -> Schema:
        self._source.work.spend()
        if isinstance(schema, bool):
            return schema
        given = present(schema)
        self._source.work.spend(characters=len(given))
        node = {key: given[key] for key in _COPIED if key in given}
        node |= _bounds(given) | _counts(given)
        try:
            if "$ref" in given:
                self._pending.append(target := self._source.target(schema))
                node["$ref"] = self._targets[id(target)][0]
            parts = [
                *self._string(given, node),
                *self._array(given, node, place),
                *self._object(given, node, place),
                *self._combined(given, place),
            ]
        except UnsupportedError as error:
            raise refusal(place, str(error)) from None
        if False in parts or [] in (node.get("type"), node.get("enum")):
            result: Schema = False
        elif parts := [part for part in parts if part not in ({}, True)]:
            result = parts[0] if len(parts) == 1 and not node else node | {"allOf": parts}
        else:
            result = node
        return {"anyOf": [result, {"type": "null"}]} if given.get("nullable") is True else result

    def _list(self, given: Node, key: str, place: str) -> list[Schema]:
        return [self._schema(x, below(place, key, at)) for at, x in enumerate(given.get(key, ()))]

    def _patterns(self, pattern: str) -> list[str]:
        self._source.work.spend(len(pattern) // 4)
        return patterns.translate(pattern)

    # Each of these three fills in `node`, and yields further schemas that its values must fit.

    def _string(self, given: Node, node: Node) -> Iterator[Schema]:
        if "pattern" in given:
            yield from ({"pattern": each} for each in self._patterns(given["pattern"]))
        if (format := given.get("format")) in patterns.TIME_FORMATS:
            yield {"pattern": patterns.TIME_FORMATS[format]}
        elif format in patterns.BUILT_IN_FORMATS:
            node["format"] = format

    def _array(self, given: Node, node: Node, place: str) -> Iterator[Schema]:
        old_draft = isinstance(given.get("items"), list)
        first, rest = ("items", "additionalItems") if old_draft else ("prefixItems", "items")
        if prefix := self._list(given, first, place):
            node["prefixItems"] = prefix
            if given.keys().isdisjoint((rest, "unevaluatedItems", "minItems", "maxItems")):
                node["minItems"] = node["maxItems"] = len(prefix)  # Some zods write tuples so.
        for key, new_key in ((rest, "items"), ("unevaluatedItems", "unevaluatedItems")):
            if key in given:
                node[new_key] = self._schema(given[key], below(place, key))
        if "contains" in given and (count := int(given.get("minContains", 1))):
            self._source.work.spend(count)
            wanted = self._schema(given["contains"], below(place, "contains"))
            yield {
                "prefixItems": [True] * len(prefix) + [wanted] * count,
                "minItems": len(prefix) + count,
            }
        if given.get("uniqueItems") is True and not prefix and given.get("type") == "array":
            yield self._unique(given.get("items", True))

    def _unique(self, items: Any) -> Schema:
        outline = self._source.outline(items)
        values = list(outline.values.values()) if outline.values else None
        if values is None and outline.kinds == {"boolean"}:
            values = [True, False]
        if values is None:
            return True
        if len(values) > _MAX_UNIQUE_VALUES:
            return {"maxItems": min(len(values), _MAX_ITEMS)}
        sizes = range(len(values) + 1)
        return {"enum": [list(row) for n in sizes for row in itertools.permutations(values, n)]}

    def _object(self, given: Node, node: Node, place: str) -> Iterator[Schema]:
        for key in ("additionalProperties", "unevaluatedProperties"):
            if key in given:
                node[key] = self._schema(given[key], below(place, key))
        if "properties" in given:
            node["properties"] = {
                name: self._schema(child, below(place, "properties", name))
                for name, child in given["properties"].items()
            }
        for pattern, child in given.get("patternProperties", {}).items():
            node.setdefault("patternProperties", {})[self._key_pattern(pattern)] = self._schema(
                child, below(place, "patternProperties", pattern)
            )
        if "propertyNames" in given:
            yield from self._keys(given["propertyNames"], node)

    def _key_pattern(self, pattern: str) -> str:
        main, *others = self._patterns(pattern)
        if others:
            raise UnsupportedError("a pattern for keys cannot have look-arounds")
        return main

    def _keys(self, names: Any, node: Node) -> Iterator[Schema]:
        outline = self._source.outline(names)
        if outline.values is not None or not outline.kinds:
            # A record with numbers for keys lists them as numbers.
            listed = [
                x if isinstance(x, str) else text for text, x in (outline.values or {}).items()
            ]
            self._source.work.spend(len(listed))
            yield {"properties": dict.fromkeys(listed, True), "additionalProperties": False}
            return
        rules = {key: x for part in self._source.conjuncts(names) for key, x in part.items()}
        pattern = rules.get("pattern", patterns.KEY_FORMATS.get(rules.get("format", "")))
        lengths = _counts(rules)
        least, most = lengths.get("minLength", 0), lengths.get("maxLength")
        if pattern is None and not least and most is None:
            return
        values = node.get("additionalProperties", True)
        allowed = node.get("patternProperties") or {"": values}
        if pattern is not None and "" in allowed:
            allowed = {self._key_pattern(pattern): allowed[""]}
        if least or most is not None:
            allowed = {patterns.with_length(key, least, most): x for key, x in allowed.items()}
        node |= {"patternProperties": allowed, "additionalProperties": False}

    def _combined(self, given: Node, place: str) -> Iterator[Schema]:
        if "anyOf" in given:
            yield _union(self._list(given, "anyOf", place))
        yield from self._list(given, "allOf", place)
        if "oneOf" in given:
            branches = self._list(given, "oneOf", place)
            for at, added in enumerate(logic.exclusions(given["oneOf"], self._source)):
                if added:
                    branches[at] = {"allOf": [branches[at], self._schema({"allOf": added}, place)]}
            yield _union(branches)
        if "not" in given:
            yield self._schema(logic.negate(given["not"], self._source), below(place, "not"))
        if "if" in given and ("then" in given or "else" in given):
            test, then, otherwise = (
                self._schema(given.get(key, True), below(place, key))
                for key in ("if", "then", "else")
            )
            failed = self._schema(logic.negate(given["if"], self._source), below(place, "if"))
            yield _union([{"allOf": [test, then]}, {"allOf": [failed, otherwise]}])
        for union in logic.dependencies(given):
            yield self._schema(union, place)


def _union(branches: list[Schema]) -> Schema:
    possible = [branch for branch in branches if branch is not False]
    return {"anyOf": possible} if len(possible) > 1 else possible[0] if possible else False


def _counts(given: Mapping[str, Any]) -> Node:
    counts = {
        key: int(given[key])
        for key in keywords.COUNTS
        if key in given and (key.startswith("min") or given[key] < _UNREACHABLE_COUNT)
    }
    if "maxItems" in counts:
        counts["maxItems"] = min(counts["maxItems"], max(_MAX_ITEMS, counts.get("minItems", 0)))
    return counts


def _bounds(given: Mapping[str, Any]) -> Node:
    """Returns the limits on a number, moved inward where llguidance could not compile them."""
    bounds = {}
    for key, outward in (("minimum", -1), ("maximum", 1)):
        exclusive = f"exclusive{key.title()}"
        values = {name: given[name] for name in (key, exclusive) if name in given}
        if isinstance(values.get(exclusive), bool) and values.pop(exclusive) and key in values:
            values = {exclusive: values[key]}  # as in draft 4
        for name, value in values.items():
            if value * outward >= 1e308:  # Every float is within this.
                continue
            if value * outward > _LARGEST:
                value = outward * _LARGEST
            elif 0 < abs(value) < _SMALLEST:
                value = 0 if value * outward > 0 else -outward * _SMALLEST
            bounds[name] = value
    return bounds
