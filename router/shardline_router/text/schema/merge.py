"""Merges the schemas that one value must all fit, and collects the definitions that stay in use.

llguidance can intersect schemas itself, but not through a recursive `$ref`. Some keywords, too,
make sense only once all of an object's properties are known.
"""

import json
import math
from collections.abc import Iterator
from typing import Any

from shardline_router.text.schema.source import kinds_of_type, literals, type_of_kinds
from shardline_router.text.schema.work import Node, Schema, Work, refusal

_PREFIX = "#/$defs/"
_OBJECT = ("properties", "patternProperties", "additionalProperties")
_ARRAY = ("prefixItems", "items")
# llguidance reads the keywords before one of these apart from those after it, so these go last.
_LAST = ("const", "enum", "anyOf", "allOf")
_SIZED = ("properties", "required", "enum", "prefixItems")
_MAX_INLINED_CHARACTERS = 2000
_MAX_SPLIT_CHARACTERS = 32_000


class Merger:
    def __init__(self, definitions: dict[str, Schema], work: Work) -> None:
        self._definitions, self._work = definitions, work
        self._merged_names: dict[str, str] = {}  # by the text of what was merged
        self._pending: list[str] = []
        self.settled = True  # False if a second rewrite may simplify the result

    def run(self, root: Schema) -> Node:
        """The result's root is no `$ref`, so that its properties can be read off it."""
        result = self._finish(self._split(self._merge(root)))
        if result is False:
            raise refusal("#", "no value fits the schema")
        used: dict[str, Schema] = {}
        while self._pending:
            if (name := self._pending.pop()) not in used:
                used[name] = self._finish(self._merge(self._definitions[name]))
                self.settled &= used[name] is not False
        return ({} if result is True else result) | ({"$defs": used} if used else {})

    def _split(self, root: Schema) -> Schema:
        """Turns a small object with unions into a union of plain objects. Tool formats that write
        each argument by itself can enforce only those."""
        if isinstance(root, bool) or "anyOf" not in root or root.get("type") != "object":
            return root
        copies = math.prod(len(x.get("anyOf", [x])) for x in (root, *root.get("allOf", ())))
        small = copies * len(self._text(root)) <= _MAX_SPLIT_CHARACTERS
        self.settled &= not small
        return self._merge(root, split=True) if small else root

    def _child(self, schema: Schema) -> Schema:
        self._work.spend()
        if isinstance(schema, bool):
            return schema
        if schema.keys() == {"$ref"}:
            # llguidance can leave out an impossible option, but not an impossible definition.
            return self._definitions[schema["$ref"]] is not False and self._refer(schema["$ref"])
        if schema.keys().isdisjoint(("$ref", "allOf")) and not self._must_distribute(schema):
            return self._finish(schema)
        if (key := self._text(schema)) not in self._merged_names:
            merged = self._merge(schema)
            if '"$ref"' not in key:
                return self._finish(merged)
            text = self._text(merged)
            if '"$ref"' not in text and len(text) <= _MAX_INLINED_CHARACTERS:
                return self._finish(merged)
            # Under a name, the merged schema can contain itself.
            name = f"merged{len(self._definitions)}"
            while name in self._definitions:
                name += "_"
            self._merged_names[key], self._definitions[name] = name, merged
        return self._refer(self._merged_names[key])

    def _refer(self, name: str) -> Node:
        self._pending.append(name)
        return {"$ref": _PREFIX + name}

    def _text(self, schema: Schema) -> str:
        """Pays as it goes, as a schema that shares its parts may have an enormous text."""
        pieces: list[Any] = []
        for piece in json.JSONEncoder().iterencode(schema):
            self._work.spend(len(pieces) % 8 == 0, len(piece))
            pieces.append(piece)
        return "".join(pieces)

    def _parts(self, schema: Schema, path: tuple[str, ...] = ()) -> Iterator[Schema]:
        self._work.spend()
        if isinstance(schema, bool):
            yield schema
            return
        if (name := schema.get("$ref")) is not None:
            if name in path:
                raise refusal(_PREFIX + name, "the definition is a `$ref` to itself")
            yield from self._parts(self._definitions[name], (*path, name))
        yield {key: value for key, value in schema.items() if key not in ("$ref", "allOf")}
        for part in schema.get("allOf", ()):
            yield from self._parts(part, path)

    def _merge(self, schema: Schema, split: bool = False) -> Schema:
        """Returns a schema without `$ref`, whose `allOf` has only what is left for llguidance."""
        parts = list(self._parts(schema))
        if False in parts:
            return False
        nodes = [part for part in parts if isinstance(part, dict) and part]
        unions = [node.pop("anyOf") for node in nodes if "anyOf" in node]
        merged: Node = {}
        left: list[Node] = []
        for node in self._widened(nodes):
            self._work.spend(sum(len(x.get(key, ())) for x in (merged, node) for key in _SIZED))
            left += _absorb(merged, node)
        if [] in (merged.get("type"), merged.get("enum")):
            return False
        for at, union in enumerate(unions):
            if (merged or len(unions) > 1) and (split or self._adds_properties(union, merged)):
                rest = [*nodes, *({"anyOf": other} for other in unions[:at] + unions[at + 1 :])]
                return {
                    "anyOf": [self._merge({"allOf": [*rest, branch]}, split) for branch in union]
                }
        if unions:
            merged["anyOf"] = unions[0]
        left += ({"anyOf": union} for union in unions[1:])
        return merged | {"allOf": left} if left else merged

    def _must_distribute(self, node: Node) -> bool:
        """Whether the node's other keywords have to move into each branch of its union."""
        return len(node) > 1 and self._adds_properties(node.get("anyOf", []), node)

    def _adds_properties(self, union: list[Schema], node: Node) -> bool:
        """Whether a branch has, or may have through a `$ref`, properties that the node lacks."""
        for branch in union:
            self._work.spend()
            if isinstance(branch, dict):
                self._work.spend(len(names := branch.get("properties", {}).keys()))
                if "$ref" in branch or not names <= node.get("properties", {}).keys():
                    return True
                if self._adds_properties(
                    [*branch.get("anyOf", ()), *branch.get("allOf", ())], node
                ):
                    return True
        return False

    def _widened(self, nodes: list[Node]) -> list[Node]:
        """zod closes the sides of an intersection, so one may forbid what the other requires. It
        means an object with the properties of both."""
        listed = {name: True for node in nodes for name in node.get("properties", ())}
        required = {name for node in nodes for name in node.get("required", ()) if name in listed}
        closed = [
            node
            for node in nodes
            if node.get("additionalProperties") is False and "patternProperties" not in node
        ]
        if all(required <= node.get("properties", {}).keys() for node in closed):
            return nodes
        self._work.spend(len(closed) * len(listed))
        ids = set(map(id, closed))
        return [
            node | {"properties": listed | node.get("properties", {})} if id(node) in ids else node
            for node in nodes
        ]

    def _finish(self, merged: Schema) -> Schema:
        """Settles the keywords that need the whole of a merged schema, and goes on below it."""
        if isinstance(merged, bool):
            return merged
        node = dict(merged)
        if "unevaluatedItems" in node:
            node.setdefault("items", node.pop("unevaluatedItems"))
        if "unevaluatedProperties" in node:
            node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
        if "patternProperties" in node and node.keys().isdisjoint(("properties", "required")):
            node.setdefault("additionalProperties", False)  # pydantic's dict with a key pattern
        _count_properties(node)
        result: Node = {}
        for key in sorted(node, key=_LAST.__contains__):
            value = node[key]
            if key in ("properties", "patternProperties"):
                self._work.spend(characters=sum(map(len, value)))
                value = {name: self._child(child) for name, child in value.items()}
            elif key in ("items", "additionalProperties"):
                value = self._child(value)
            elif key == "prefixItems":
                value = list(map(self._child, value))
            elif key == "anyOf":
                value = [x for x in map(self._child, value) if x is not False]
                self.settled &= len(value) == len(node[key])
                if not value or (len(value) == len(node) == 1):
                    return value[0] if value else False
            elif key == "allOf":
                value = list(map(self._finish, value))
            else:
                self._work.spend(0, len(repr(value)))
            result[key] = value
        return result


def _both(a: Schema, b: Schema) -> Schema:
    if a is False or b is False:
        return False
    return b if a in (True, {}) else a if b in (True, {}) or a is b else {"allOf": [a, b]}


def _absorb(merged: Node, node: Node) -> Iterator[Node]:
    """Adds the node's keywords to `merged`, and yields those that cannot be combined with its."""
    node = dict(node)
    if not merged.keys().isdisjoint(_OBJECT) and (shape := _take(node, _OBJECT)):
        if "patternProperties" in merged or "patternProperties" in shape:
            yield shape
        else:
            _absorb_properties(merged, shape)
    if not merged.keys().isdisjoint(_ARRAY) and (shape := _take(node, _ARRAY)):
        _absorb_items(merged, shape)
    if not merged.keys().isdisjoint(("const", "enum")) and (values := literals(node)) is not None:
        _take(node, ("const", "enum"))
        known = literals(_take(merged, ("const", "enum"))) or {}
        merged["enum"] = [value for text, value in known.items() if text in values]
    for key, value in node.items():
        if key not in merged:
            merged[key] = value
        elif key == "type":
            merged[key] = type_of_kinds(kinds_of_type(merged[key]) & kinds_of_type(value))
        elif key == "required":
            merged[key] = list(dict.fromkeys([*merged[key], *value]))
        elif key.startswith(("min", "exclusiveMin")):
            merged[key] = max(merged[key], value)
        elif key.startswith(("max", "exclusiveMax")):
            merged[key] = min(merged[key], value)
        elif key.startswith("unevaluated"):
            merged[key] = _both(merged[key], value)
        elif merged[key] != value:
            yield {key: value}


def _take(node: Node, keys: tuple[str, ...]) -> Node:
    return {key: node.pop(key) for key in keys if key in node}


def _absorb_properties(merged: Node, node: Node) -> None:
    a, b = merged.get("properties", {}), node.get("properties", {})
    rest_a, rest_b = (x.get("additionalProperties", True) for x in (merged, node))
    merged["properties"] = {name: _both(a.get(name, rest_a), b.get(name, rest_b)) for name in a | b}
    if "additionalProperties" in node:
        merged["additionalProperties"] = _both(rest_a, rest_b)


def _absorb_items(merged: Node, node: Node) -> None:
    def item(schema: Node, at: int) -> Any:
        prefix = schema.get("prefixItems", ())
        return prefix[at] if at < len(prefix) else schema.get("items", True)

    if length := max(len(x.get("prefixItems", ())) for x in (merged, node)):
        merged["prefixItems"] = [_both(item(merged, at), item(node, at)) for at in range(length)]
    if "items" in node:
        merged["items"] = _both(merged.get("items", True), node["items"])


def _count_properties(node: Node) -> None:
    """llguidance cannot count optional properties, except to have one of them. So this requires
    the first ones, or forbids the last ones."""
    if node.keys().isdisjoint(("minProperties", "maxProperties")):
        return
    required, properties = node.get("required", []), node.get("properties", {})
    taken = set(required)
    optional = [name for name, x in properties.items() if x is not False and name not in taken]
    least = node.get("minProperties", 0) - len(taken)
    most = node["maxProperties"] - len(taken) if "maxProperties" in node else None
    if not optional or (least <= 0 and most is None) or (most is not None and most < max(least, 0)):
        return
    if least >= len(optional):
        node["required"] = [*required, *optional]
        return
    node["additionalProperties"] = False
    if most is not None and most >= len(optional):
        most = None
        del node["maxProperties"]
    if least > 1 or most not in (None, 1):
        _take(node, ("minProperties", "maxProperties"))
        node["required"] = [*required, *optional[: max(least, 0)]]
        if most is not None:
            node["properties"] = properties | dict.fromkeys(optional[most:], False)
