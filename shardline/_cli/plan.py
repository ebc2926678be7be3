"""Works out the flags of the server and of each model, for `serve` and `router`.

From the weakest to the strongest, a model's settings are: the environment, the top level of the
config file, the model's entry there, and the command line.
"""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args

import typer
from typer.core import TyperCommand

from shardline._cli import config_file, groups, logs
from shardline._cli.arguments import ModelCommand, Settings
from shardline._cli.config_keys import Keys
from shardline._errors import CommandError
from shardline_router.core.loading import MAX_MODELS

F = TypeVar("F")  # a command's flags

_TGI_NAMES = {
    "--max-input-length": "--max-input-tokens",
    "--max-batch-total-tokens": "--kv-cache-tokens",
}
_NEVER_SHARED = ("--model-id", "--served-model-name", "--shards")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Configured(Generic[F]):
    """One model's flags, and where each came from."""

    flags: F
    settings: Settings
    place: str = ""  # of its entry in the config file

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Adds to an error the line of the first flag that it names, or else the model's."""
        try:
            yield
        except CommandError as error:
            named = (self.settings.get(name) for name in re.findall(r"--[a-z-]+", str(error)))
            places = [found[-1][0].rpartition(": ")[0] for found in named if found]
            place = next(filter(None, places), self.place)
            raise CommandError(f"{place}: {error}" if place else str(error)) from None


@dataclass(frozen=True)
class Plan(Generic[F]):
    server: Configured[F]  # It has the server-wide flags, and the defaults for a model.
    models: list[Configured[F]]
    is_list: bool  # whether the config file has `models`
    keys: Keys
    read: Callable[[Settings], F]  # raises CommandError


def layered(*layers: Settings) -> Settings:
    """The last one wins."""
    result: Settings = {}
    for layer in layers:
        for name in layer.keys() & _TGI_NAMES.keys():
            result.pop(_TGI_NAMES[name], None)
        result |= layer
    return result


def as_settings(flags: Mapping[str, object]) -> Settings:
    """Takes values by the names of the dataclasses' fields."""

    def given(value: object) -> object:
        return value or None if value is None or isinstance(value, bool) else str(value)

    names = {name: f"--{name.replace('_', '-')}" for name in flags}
    return {names[name]: [(names[name], given(value))] for name, value in flags.items()}


def check_per_model(settings: Settings, fix: str) -> None:
    for name in settings.keys() & groups.SERVER_WIDE:
        raise CommandError(f"{settings[name][0][0]}: that applies to the whole server; {fix}")


class PlannedCommand(ModelCommand):
    """Its callback only gathers the flags, and is called for each model. `run` does the work."""

    def run(self, plan: Plan[Any]) -> None:
        raise NotImplementedError

    def adjust(self, ctx: Any, settings: Settings) -> None:
        """May change `ctx.params` before the callback gets them."""

    def invoke(self, ctx: Any) -> None:
        logs.configure(ctx.params["json_output"])  # for an error in the file
        given: Settings = ctx.meta["settings"]
        notes, keys, path = ctx.meta["notes"], self._keys(ctx), ctx.params["config"]
        entries, sections = config_file.read(Path(path).expanduser()) if path else ([], None)
        folder = Path(path or "").expanduser().absolute().parent

        def from_file(entries: list[config_file.Entry]) -> Settings:
            settings, ignored = keys.settings(entries)
            notes.extend(ignored)
            moved = keys.beside(folder, settings)
            if "--model-id" in settings and "--model-id" not in given:
                # Clients know the model by what the file says, and not by its full path.
                moved.setdefault("--served-model-name", settings["--model-id"])
            return moved

        top = from_file(entries)
        shared = layered(top, given)
        server = Configured(self._read(ctx, shared, inherits=True), shared)
        models = [] if sections else [server]
        for section in sections or ():
            for name in shared.keys() & _NEVER_SHARED:
                label = shared[name][0][0]
                raise CommandError(f"{label}: with `models`, that goes in each model's entry")
            own = from_file(section.entries)
            check_per_model(own, "move it out of `models`")
            _check_entry(own, section.place, models)
            settings = layered(top, own, given)
            models.append(Configured(self._read(ctx, settings), settings, section.place))
        logs.configure(server.flags.common.json_output)
        for note in notes:
            log.warning("%s", note)
        self.run(Plan(server, models, bool(sections), keys, lambda s: self._read(ctx, s)))

    def _keys(self, ctx: Any) -> Keys:
        kinds = {name: get_args(hint)[0] for name, hint in self.callback.__annotations__.items()}
        paths = [p for p in self.params if Path in (kinds[p.name], *get_args(kinds[p.name]))]
        repeatable = [option.opts[0] for option in self.params if option.multiple]
        return Keys(self.own_flags(ctx), repeatable, [option.opts[0] for option in paths])

    def _read(self, outer: Any, settings: Settings, inherits: bool = False) -> Any:
        """`inherits` says whether the environment's MODEL_ID and the like describe this model."""
        ctx = type(outer)(self, info_name=outer.info_name)
        try:
            self.parse_settings(ctx, settings)
        except typer.BadParameter as error:
            name = error.param_hint or (error.param.opts[0] if error.param else "a flag")
            raise CommandError(f"{name}: {error.message}") from None
        for option in () if inherits else self.params:
            if option.opts[0] in groups.PER_CHECKPOINT and (
                ctx.get_parameter_source(option.name).name == "ENVIRONMENT"
            ):
                ctx.params[option.name] = option.default
        self.adjust(ctx, settings)
        return TyperCommand.invoke(self, ctx)


def name_of(settings: Settings) -> object:
    values = (
        settings.get(flag, [("", None)])[-1][1] for flag in ("--served-model-name", "--model-id")
    )
    return next(filter(None, values), None)


def _check_entry(own: Settings, place: str, earlier: list[Configured[Any]]) -> None:
    if not own.get("--model-id", [("", None)])[-1][1]:
        raise CommandError(f"{place}: this entry needs `model`: a Hub id, a folder or a GGUF file")
    if len(earlier) == MAX_MODELS:
        raise CommandError(f"{place}: a server can have at most {MAX_MODELS} models")
    for other in earlier:
        if name_of(other.settings) == name_of(own):
            raise CommandError(
                f"{place}: the model at {other.place} is also named {name_of(own)!r}; give one of "
                "them another `name`"
            )
