"""Reads the marks from a checkpoint's `response_template`, which is transformers' description of a
reply. Its regular expressions are never run: they only give an example to learn from."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardline_router.text.grammar_builder import dumps
from shardline_router.text.tools import learning
from shardline_router.text.tools.format import Marks
from shardline_router.text.tools.literals import Literals

_MAX_PATTERN_CHARACTERS = 1024
_GROUP_BODY = r"(?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\[\\])*"
_NAMED_GROUP = re.compile(rf"\(\?P?<(\w+)>{_GROUP_BODY}\)")
_PLAIN_GROUP = re.compile(rf"\((?:\?:)?({_GROUP_BODY})\)")
_SPELLINGS = {r"\s*": "", r"\s+": " ", r"\s?": "", r"\n?": "\n", r"\n*": "\n", r"\n": "\n"}


class Described(NamedTuple):
    reasoning: Marks | None = None
    calls: str | None = None  # the probe's calls, as the template describes them


def describe(template: Any) -> Described:
    """Raises ValueError if it has a part that we cannot use."""
    try:
        fields = template["fields"]
        keys = fields.keys() & {"thinking", "reasoning", "reasoning_content"}
        field = fields[min(keys)] if keys else None
        reasoning = field and Marks(_mark(field, "open", {}), _mark(field, "close", {}))
        calls = _write_calls(fields["tool_calls"]) if "tool_calls" in fields else None
        return Described(reasoning if reasoning and all(map(str.strip, reasoning)) else None, calls)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"its form is unexpected ({error!r})") from None


def _mark(field: Mapping[str, Any], side: str, groups: Mapping[str, str]) -> str:
    if pattern := field.get(f"{side}_pattern"):
        return _example(pattern, groups)
    literal = field.get(side, "")
    return str(literal[0] if isinstance(literal, list) else literal)


def _example(pattern: str, groups: Mapping[str, str]) -> str:
    """A text that the pattern matches, with these values for its named groups."""
    if len(pattern) > _MAX_PATTERN_CHARACTERS:
        raise ValueError(f"a pattern has over {_MAX_PATTERN_CHARACTERS} characters")
    text = _NAMED_GROUP.sub(lambda found: groups.get(found[1], learning.IDS[0]), pattern)
    text = _PLAIN_GROUP.sub(lambda found: _first_option(found[1]), text)

    def spell(found: re.Match[str]) -> str:
        piece = found[0]
        if piece in _SPELLINGS:
            return _SPELLINGS[piece]
        if piece == r"\d+":
            return "0"
        if piece in ("^", "$", "?"):
            return ""
        if piece[0] != "\\" or piece[1].isalnum():
            raise ValueError(f"{piece} in the pattern {pattern!r} has no fixed text")
        return piece[1]

    return re.sub(r"\\[snd][*+?]|\\.|[\^$?*+\[(]", spell, _first_option(text))


def _first_option(pattern: str) -> str:
    return re.split(r"(?<!\\)\|", pattern)[0]


def _write_calls(field: Mapping[str, Any]) -> str:
    function = (field.get("transform") or {}).get("function", "{content}")
    if isinstance(function, str):
        function = {"name": "{content.name}", "arguments": "{content.arguments}"}
    name_key, arguments_key = (function[key][1:-1].split(".")[-1] for key in ("name", "arguments"))
    parser, options = field.get("content"), field.get("content_args") or {}
    bodies = []
    for name, arguments in learning.CALLS:
        if parser == "python-call-list":
            bodies.append(Literals().write(name, arguments))
        elif parser == "xml-inline":
            entries = ({"key": key, "value": str(value)} for key, value in arguments.items())
            bodies.append("".join(_example(options["tag_pattern"], entry) for entry in entries))
        elif parser != "json":
            raise ValueError(f"calls with the content {parser!r} are not supported")
        elif options.get("unquoted_keys"):
            quote = (options.get("string_delims") or ['"'])[0][0]
            bodies.append(Literals("{}", ":", ",", quote).write("", arguments))
        else:
            whole = {name_key: name, arguments_key: arguments}
            bodies.append(dumps(arguments if arguments_key == "content" else whole))
    if parser == "python-call-list" or field.get("transform_each"):
        bodies = [f"[{', '.join(bodies)}]"]
    names = ({name_key: name} for name, _ in learning.CALLS)
    return "".join(
        _mark(field, "open", name) + body + _mark(field, "close", name)
        for name, body in zip(names, bodies[: None if field.get("repeats") else 1], strict=False)
    )
