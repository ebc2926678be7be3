"""Rewrites a command line into our own flags, before typer parses it.

A bare word is the model, a flag may have underscores, and `serve` takes vLLM's flags. So typer,
`--help` and the commands themselves know only one name for each setting.
"""

import difflib
import logging
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, TypeAlias

import typer
from typer.core import TyperCommand

from shardline._cli import flags, logs, vllm
from shardline._errors import CommandError

log = logging.getLogger(__name__)

_BARE = "the model argument"
_MODEL = vllm.Flag(lambda model: {"--model-id": model})
# vLLM takes several values for these. A second one would pass for the model.
_SINGLE = ("--api-key", "--served-model-name")
# The values for one of our flags, each with the name under which it was given.
Found: TypeAlias = list[tuple[str, object]]
Settings: TypeAlias = dict[str, Found]  # by our name for the flag


@dataclass(frozen=True)
class Given:
    name: str  # for messages
    values: list[str]
    flag: vllm.Flag


def _own(name: str, is_switch: bool) -> vllm.Flag:
    if is_switch:
        return vllm.Flag(lambda: {name: True}, "none")
    return vllm.Flag(lambda value: {name: value})


def _split(ctx: Any, args: list[str], known: Mapping[str, vllm.Flag]) -> Iterator[Given]:
    """Groups the words of a command line by flag."""
    words = deque(args)
    while words:
        word = words.popleft()
        if word == "--":
            yield from (Given(_BARE, [word], _MODEL) for word in words)
            return
        if not word.startswith("-"):
            yield Given(_BARE, [word], _MODEL)
            continue
        name, equals, value = word.partition("=")
        name, values = name.replace("_", "-"), [value] if equals else []
        if name not in known:
            ctx.fail(_unknown(name, known))
        flag = known[name]
        if flag.values == "one" and not values and words:
            values.append(words.popleft())
        while flag.values == "many" and not equals and words and not words[0].startswith("-"):
            values.append(words.popleft())
        if flag.values != "none" and not values:
            ctx.fail(f"{name} needs a value.")
        yield Given(name, values, flag)


def _unknown(name: str, known: Mapping[str, vllm.Flag]) -> str:
    if close := difflib.get_close_matches(name, known, 1, 0.8):
        return f"No such option: {name}. Did you mean {close[0]}?"
    return f"No such option: {name}. For vLLM's and llama.cpp's flags, see docs/migrating.md."


def _check_one_model(given: list[Given]) -> None:
    if sum(entry.name in (_BARE, "--model", "--model-id") for entry in given) > 1:
        for before, entry in pairwise(given):
            if entry.name == _BARE and before.name in _SINGLE:
                raise CommandError(f"{before.name} takes only one value")
    if len(bare := [entry.values[0] for entry in given if entry.name == _BARE]) > 1:
        raise CommandError(f"give one model, not both {bare[0]!r} and {bare[1]!r}")


def translate(given: list[Given]) -> tuple[Settings, list[str]]:
    """Returns what sets each of our flags, and a note for each flag that is ignored."""
    settings: Settings = {}
    notes = []
    for entry in given:
        is_switch = entry.flag.values == "none"
        try:
            meaning = entry.flag.translate(*([] if is_switch else entry.values))
            if is_switch and entry.values:
                raise ValueError("it takes no value")
        except ValueError as error:
            raise CommandError(f"{entry.name}: {error}") from None
        if isinstance(meaning, str):
            notes.append(f"{entry.name} is ignored: {meaning}")
        else:
            for ours, value in meaning.items():
                settings.setdefault(ours, []).append((entry.name, value))
    return settings, notes


def _all(found: Found) -> list[object]:
    return [item for _, value in found for item in (value if isinstance(value, list) else [value])]


def _agreed(ours: str, found: Found) -> object:
    """The last value counts if one name is repeated, but different names must agree."""
    by_name = dict(found)
    if len(set(by_name.values())) > 1:
        raise CommandError(f"{' and '.join(by_name)} disagree about {ours}; give only one of them")
    return found[-1][1]


class ModelCommand(TyperCommand):
    """A command that has --model-id."""

    foreign: ClassVar[Mapping[str, vllm.Flag]] = {}

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = list(_split(ctx, args, {**self.own_flags(ctx), "--model": _MODEL, **self.foreign}))
        _check_one_model(given)
        settings, ctx.meta["notes"] = translate(given)
        return self.parse_settings(ctx, settings)

    def own_flags(self, ctx: Any) -> dict[str, vllm.Flag]:
        return {
            name: _own(name, getattr(parameter, "is_flag", False))
            for parameter in self.get_params(ctx)
            for name in parameter.opts
        }

    def parse_settings(self, ctx: Any, settings: Settings) -> list[str]:
        ctx.meta["settings"] = settings
        repeatable = {name for option in self.params if option.multiple for name in option.opts}
        words = [
            ours if value is True else f"{ours}={value}"
            for ours, found in settings.items()
            for value in (_all(found) if ours in repeatable else [_agreed(ours, found)])
            if value is not None
        ]
        try:
            return super().parse_args(ctx, words)
        except typer.BadParameter as error:
            ours = error.param.opts[0] if error.param else ""
            if ours in settings and (name := settings[ours][-1][0]) != ours:
                error.param_hint = name  # The user may never have heard of our name for it.
            raise

    def invoke(self, ctx: Any) -> Any:
        if ctx.meta["notes"]:
            logs.configure(ctx.params["json_output"])
        for note in ctx.meta["notes"]:
            log.warning("%s", note)
        return super().invoke(ctx)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[MODEL]", *super().collect_usage_pieces(ctx)]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        for parameter in self.params:
            if parameter.name == "tool_format":
                parameter.metavar = f"<{'|'.join(flags.tool_formats())}>"
        super().format_help(ctx, formatter)
