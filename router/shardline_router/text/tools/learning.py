"""Derives a format's marks from text in which the model's template wrote known calls."""

import contextlib
import json
import re
from collections.abc import Sequence

from shardline_router.core.request import Tool
from shardline_router.text.tools import marks
from shardline_router.text.tools.format import Call, Expected, ReasoningState
from shardline_router.text.tools.json_calls import JsonArguments, JsonObject
from shardline_router.text.tools.literals import Literals
from shardline_router.text.tools.marked import CallSyntax, MarkedFormat, Shape
from shardline_router.text.tools.parts import ReplyParts
from shardline_router.text.tools.reader import TextReader
from shardline_router.text.tools.tagged import Tagged

# No template has these words. The keys are out of order, which shows whether it sorts them.
NAME, OTHER_NAME = "probe_first", "probe_second"
TEXT_KEY, NUMBER_KEY, TEXT, NUMBER = "probe_word", "probe_count", "probe_value", 90417
IDS = "probeid01", "probeid02"
ARGUMENTS = {TEXT_KEY: TEXT, NUMBER_KEY: NUMBER}
CALLS: Sequence[Call] = (NAME, ARGUMENTS), (OTHER_NAME, ARGUMENTS)
_PROPERTIES = {
    TEXT_KEY: {"type": "string", "description": "A word."},
    NUMBER_KEY: {"type": "integer", "description": "A count."},
}
DESCRIPTION = "probe_description"
TOOLS = [
    Tool(name, DESCRIPTION, {"type": "object", "properties": _PROPERTIES, "required": [TEXT_KEY]})
    for name, _ in CALLS
]


def learn_syntax(text: str) -> CallSyntax | None:
    """`text` is the first of `CALLS`, or both, with their marks and nothing else.

    Returns None unless the result parses that text back.
    """
    # An id, or a small number that is not part of a word, differs from call to call.
    general = re.sub(rf"{'|'.join(IDS)}|(?<=[\":])[012](?![\w.])", marks.HOLE, text)
    for find in (_json_object, _json_arguments, _literals, _tagged):
        with contextlib.suppress(ValueError):
            shape, start, end = find(general, NAME)
            between, last = None, end
            if OTHER_NAME in general:
                _, next_start, last = find(general, OTHER_NAME)
                between = general[end:next_start]
            syntax = CallSyntax(general[:start], between, general[last:], shape)
            has_opening = marks.head(syntax.open) or shape.stands_alone
            if has_opening and NAME not in syntax.open and parses(syntax, text):
                return syntax
    return None


def parses(syntax: CallSyntax, text: str) -> bool:
    """Whether the syntax finds the probe's calls in the text, and nothing else."""
    parts = ReplyParts(str, parallel=True)
    expected = Expected(ReasoningState.NONE, TOOLS)
    next(MarkedFormat("", syntax, None).read(TextReader(text), parts, expected), None)
    try:
        found = [(part.name, json.loads(part.text)) for part in parts.take(last=True)]
    except ValueError:
        return False
    return found == [call for call in CALLS if call[0] in text]


# Each of these returns a shape, and where the named call starts and ends. They raise ValueError if
# the text has another shape.


def _json_object(text: str, name: str) -> tuple[Shape, int, int]:
    at = text.index(f'"{name}"') + 1
    start = text.rindex("{", 0, at)
    _, end = json.JSONDecoder(strict=False).raw_decode(text.replace(marks.HOLE, "0"), start)
    first, last = _find_arguments(text, at)
    return JsonObject(text[start:at], text[at + len(name) : first], text[last:end]), start, end


def _json_arguments(text: str, name: str) -> tuple[Shape, int, int]:
    start = text.index(name)
    first, last = _find_arguments(text, start)
    return JsonArguments(text[start + len(name) : first]), start, last


def _find_arguments(text: str, after: int) -> tuple[int, int]:
    start = text.rindex("{", after, text.index(TEXT_KEY, after))
    value, end = json.JSONDecoder().raw_decode(text, start)
    if value != ARGUMENTS:
        raise ValueError
    return start, end


def _gaps(text: str, name: str) -> tuple[list[str], list[str], int, int]:
    """The call's keys and values in their order, the text before each, and its start and end."""
    start = text.index(name)
    words = sorted(map(str, [*ARGUMENTS, *ARGUMENTS.values()]), key=lambda w: text.index(w, start))
    gaps, end = [], start + len(name)
    for word in words:
        gaps.append(text[end : (at := text.index(word, end))])
        end = at + len(word)
    return words, gaps, start, end


def _literals(text: str, name: str) -> tuple[Shape, int, int]:
    words, gaps, start, end = _gaps(text, name)
    brackets = {"(": "()", "{": "{}"}.get(gaps[0])
    assign = gaps[words.index(str(NUMBER))]
    quote = gaps[words.index(TEXT)].removeprefix(assign)
    if not (brackets and quote and assign.strip() in (":", "=")):
        raise ValueError
    shape = Literals(brackets, assign, gaps[2].removeprefix(quote), quote, words[0] != TEXT_KEY)
    return shape, start, text.index(brackets[1], end) + 1


def _tagged(text: str, name: str) -> tuple[Shape, int, int]:
    words, gaps, start, end = _gaps(text, name)
    # Two tags both end in ">", but what they share starts with a tag of its own.
    shared = marks.common_suffix(gaps[0], gaps[2]).removeprefix(">")
    after_name, after_value = gaps[0].removesuffix(shared), gaps[2].removesuffix(shared)
    if not (shared.strip() and after_value.strip() and text.startswith(after_value, end)):
        raise ValueError
    before_text, before_json = gaps[words.index(TEXT)], gaps[words.index(str(NUMBER))]
    typed = before_json if before_json != before_text else None
    return (
        Tagged(after_name, shared, before_text, after_value, typed),
        start,
        end + len(after_value),
    )
