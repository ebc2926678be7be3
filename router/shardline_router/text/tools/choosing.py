"""Chooses a model's tool format: from a flag, its `response_template` or its chat template."""

import logging
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from shardline_router.text.tools import learning, marks, presets, response_template
from shardline_router.text.tools.format import Marks, ToolFormat
from shardline_router.text.tools.harmony import Harmony
from shardline_router.text.tools.marked import CallSyntax, MarkedFormat

log = logging.getLogger(__name__)


class Samples(NamedTuple):
    """A template's text for the probe chats, from the end of the question on. Each may be empty."""

    prompt: str = ""  # only the opening of the assistant's turn
    answer: tuple[str, str] = "", ""  # what comes before a plain answer, and after it
    reasoning: tuple[str, str] = "", ""  # the same for reasoning
    calls: str = ""


class Hints(NamedTuple):
    name: str | None = None  # from --tool-format
    response_template: Any = None
    is_token: Callable[[str], bool] = lambda _: False
    eos_tokens: Collection[str] = ()


def choose_format(source: str, samples: Samples, hints: Hints) -> tuple[ToolFormat, bool]:
    """Also returns whether the template's own calls are in that format."""
    described = _describe(hints.response_template)
    reasoning = described.reasoning or _learn_reasoning(source, samples)
    if hints.name is None and all(mark in samples.calls for mark in ("<|channel|>", "<|message|>")):
        return Harmony(), True
    answer = _answer_marks(samples)
    written = _calls_alone(samples, reasoning, hints.eos_tokens)
    syntax = learning.learn_syntax(written) if written else None
    # Where both agree, the template's is better, as it has the model's own white space.
    if described.calls and not (syntax and learning.parses(syntax, described.calls)):
        syntax = learning.learn_syntax(described.calls) or syntax
    name = hints.name
    if name is None and syntax is None:
        name = presets.by_signature(source.__contains__) or presets.by_signature(hints.is_token)
    if name == Harmony.name:
        return Harmony(), True
    if name or syntax is None:
        older = name == "mistral" and "[ARGS]" not in source and not hints.is_token("[ARGS]")
        syntax = presets.OLDER_MISTRAL if older else presets.SYNTAXES[name or "hermes"]
    format = MarkedFormat(name or _name_of(syntax), syntax, reasoning, answer)
    return format, bool(written) and learning.parses(syntax, written)


def _describe(template: Any) -> response_template.Described:
    try:
        if template:
            return response_template.describe(template)
    except ValueError as error:
        log.warning("the checkpoint's `response_template` is not used: %s", error)
    return response_template.Described()


def _name_of(syntax: CallSyntax) -> str:
    """The name of the preset with the same shape and opening, or else that of the shape."""
    opening = "".join(syntax.open.split()).removesuffix("[")
    same = (
        name
        for name, preset in presets.SYNTAXES.items()
        if preset.shape.kind == syntax.shape.kind
        and "".join(preset.open.split()).removesuffix("[") == opening
    )
    return next(same, syntax.shape.kind)


def _learn_reasoning(source: str, samples: Samples) -> Marks | None:
    before, after = samples.reasoning
    opening, closing = marks.tags(before)[-1:], marks.tags(after)[:1]
    # A tag that also ends an answer belongs to every message, and not to reasoning.
    is_own = opening and closing and closing != marks.tags(samples.answer[1])[:1]
    if not (is_own and after.lstrip().startswith(closing[0])):
        return next((pair for pair in presets.REASONING_MARKS if pair.close in source), None)
    open = before[before.rindex(opening[0]) :]
    plain_opening = samples.answer[0]
    if opening[0] in plain_opening and closing[0] not in plain_opening:
        # That tag opens every turn, so only the generation prompt can open the reasoning.
        open = samples.prompt.removeprefix(marks.common_prefix(samples.prompt, plain_opening))
    elif before.startswith(samples.prompt) and before[len(samples.prompt) :].lstrip() == open:
        open = before[len(samples.prompt) :]
    return Marks(open, after[: after.index(closing[0])] + closing[0]) if open.strip() else None


def _answer_marks(samples: Samples) -> Marks | None:
    """Finds tags that surround an answer but not calls, such as Cohere's."""
    before, after = samples.answer
    opening, closing = marks.tags(before)[-1:], marks.tags(after)[:1]
    start, found, rest = samples.calls.partition(learning.NAME)
    if not (found and opening and closing) or opening[0] in start or closing[0] in rest:
        return None
    return Marks(opening[0], closing[0])


def _calls_alone(samples: Samples, reasoning: Marks | None, eos_tokens: Collection[str]) -> str:
    """Cuts off what opens and ends the turn, which leaves what the model writes for its calls."""
    text, (before, after) = samples.calls, samples.answer
    if learning.NAME not in text:
        return ""
    start = max(len(marks.common_prefix(text, opening)) for opening in (before, samples.prompt))
    if reasoning and (at := text.find(close := reasoning.close.strip())) >= 0:
        start = max(start, at + len(close))
    last_value = max(text.rfind(learning.TEXT), text.rfind(str(learning.NUMBER)))
    endings = [*marks.tags(after), after.strip(), *eos_tokens, *presets.TURN_ENDS]
    ending = re.compile("|".join(map(re.escape, filter(None, endings)))).search(text, last_value)
    return text[start : ending.start() if ending else None]
