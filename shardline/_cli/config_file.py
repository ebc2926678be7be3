"""Reads the YAML file of --config into keys and values, each with its line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import yaml

from shardline._errors import CommandError

MAX_BYTES = 256 << 10
_MAX_VALUES, _MAX_DEPTH = 50_000, 16  # with every alias expanded
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {
    _TAG + name for name in ("str", "int", "float", "bool", "null", "timestamp", "value")
}

Value: TypeAlias = "str | bool | int | float | list[Value] | dict[str, Value] | None"
_Pairs: TypeAlias = dict[str, tuple[yaml.Node, yaml.Node]]  # each key's node and its value's


@dataclass(frozen=True)
class Entry:
    key: str
    value: Value
    place: str = ""  # such as "app.yaml:3"


@dataclass(frozen=True)
class Section:
    entries: list[Entry]
    place: str


def read(path: Path) -> tuple[list[Entry], list[Section] | None]:
    """Returns the top level's entries, and the sections under `models` if it has that key."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CommandError(f"--config {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise CommandError(f"--config {path} is larger than {MAX_BYTES >> 10} KiB")
    try:
        # Composing builds no objects and expands no aliases. It also handles a BOM, and UTF-16.
        root = yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        start = error.context_mark
        context = f" ({error.context}, from line {start.line + 1})" if start else ""
        hint = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
        raise CommandError(
            f"{path}:{mark.line + 1 if mark else 1}: not valid YAML: {error.problem}{context}{hint}"
        ) from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise CommandError(f"--config {path} is not text in UTF-8 or UTF-16") from None
    except RecursionError:
        raise CommandError(f"--config {path} is nested too deeply") from None
    return _Reader(path).document(root) if root else ([], None)


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path, self._num_values = path, 0

    def document(self, root: yaml.Node) -> tuple[list[Entry], list[Section] | None]:
        pairs = self._pairs(root, "the file", 0)
        models = pairs.pop("models", None)
        # As in Docker Compose, such keys are a place for anchors.
        top = list(self._entries({k: v for k, v in pairs.items() if not k.startswith("x-")}))
        if not models:
            return top, None
        key, node = models
        if not isinstance(node, yaml.SequenceNode) or not node.value:
            raise self._error(key, "`models` must list models, each starting with `- model: `")
        return top, [self._section(item) for item in node.value]

    def _section(self, node: yaml.Node) -> Section:
        place = self._place(node)
        if isinstance(node, yaml.ScalarNode) and node.value:
            return Section([Entry("model", node.value, place)], place)
        return Section(list(self._entries(self._pairs(node, "a model", 1))), place)

    def _entries(self, pairs: _Pairs) -> Iterator[Entry]:
        for key, node in pairs.values():
            yield Entry(key.value, self._value(node, 2), self._place(key))

    def _pairs(self, node: yaml.Node, subject: str, depth: int) -> _Pairs:
        """A mapping's own keys win over those that `<<` merges, and earlier merges over later."""
        self._count(node, depth)
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, f"{subject} must have lines such as `key: value`")
        own: _Pairs = {}
        merged: _Pairs = {}
        for key, value in node.value:
            self._count(key, depth)
            if key.tag == _TAG + "merge":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._pairs(source, "what `<<` merges", depth + 1) | merged
            elif not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be a name")
            elif (name := key.value.replace("_", "-").removeprefix("--")) in own:
                line = own[name][0].start_mark.line + 1
                raise self._error(key, f"{key.value!r} is on line {line} too; keep one of them")
            else:
                own[name] = key, value
        return merged | own

    def _value(self, node: yaml.Node, depth: int) -> Value:
        self._count(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            pairs = self._pairs(node, "it", depth).values()
            return {key.value: self._value(value, depth + 1) for key, value in pairs}
        text: str = node.value
        if node.tag not in _PLAIN_TAGS:
            raise self._error(node, "tags are not supported; put the value in quotes")
        if node.tag == _TAG + "null":
            return None
        # Only what reads the same when written back is converted. YAML would take a revision of
        # 0123 for an octal number, and a name of `no` for false.
        if node.tag == _TAG + "int" and re.fullmatch(r"0|-?[1-9]\d{0,17}", text):
            return int(text)
        if node.tag == _TAG + "bool" and text in ("true", "false"):
            return text == "true"
        return text

    def _count(self, node: yaml.Node, depth: int) -> None:
        self._num_values += 1 + len(node.value) // 64 * isinstance(node, yaml.ScalarNode)
        if depth > _MAX_DEPTH:
            raise self._error(node, "this is nested too deeply, or an alias contains itself")
        if self._num_values > _MAX_VALUES:
            raise self._error(node, f"with its aliases, the file has over {_MAX_VALUES} values")

    def _place(self, node: yaml.Node) -> str:
        return f"{self._path}:{node.start_mark.line + 1}"

    def _error(self, node: yaml.Node, reason: str) -> CommandError:
        return CommandError(f"{self._place(node)}: {reason}")
