"""Turns the entries of a config file, or the flags of an admin call, into settings."""

import difflib
import json
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from shardline._cli import vllm
from shardline._cli.arguments import Given, Settings, translate
from shardline._cli.config_file import Entry, Value
from shardline._errors import CommandError

_SYNONYMS = {"--model": "--model-id", "--name": "--served-model-name"}
_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_ADAPTER_LISTS = ("--lora-adapters", "--control-vectors")
_COMMA_LISTS = ("--shards", "--shard-weights", "--gpus", "--cuda-graphs", *_ADAPTER_LISTS)
_JSON_LISTS = ("--allowed-origins",)
_SOURCES = ("--model-id", "--draft-model")  # Each is a path or a Hub id.
_NOT_SETTINGS = ("--config", "--help", "--parent-fd")


class Keys:
    """The keys that one command takes."""

    def __init__(
        self, own: Mapping[str, vllm.Flag], repeatable: Collection[str], paths: Collection[str]
    ) -> None:
        self._own = {name: flag for name, flag in own.items() if name not in _NOT_SETTINGS}
        self._flags = {
            **self._own,
            **{name: own[ours] for name, ours in _SYNONYMS.items()},
            **vllm.FLAGS,
        }
        self._repeatable, self.paths = repeatable, paths

    def settings(self, entries: Iterable[Entry]) -> tuple[Settings, list[str]]:
        """Also returns a note for each entry that is ignored. Raises CommandError."""
        settings, notes = translate([given for entry in entries for given in self._given(entry)])
        for ours, found in settings.items():
            if ours not in self._own:
                raise CommandError(f"{found[0][0]}: that is for `shardline shard`, not the router")
        return settings, notes

    def beside(self, folder: Path, settings: Settings) -> Settings:
        """Makes the relative paths in a config file's settings start from the file's folder."""

        def moved(ours: str, value: object) -> object:
            if not isinstance(value, str):
                return value
            if ours in _ADAPTER_LISTS:
                parts = (entry.rpartition("=") for entry in value.split(","))
                return ",".join(a + b + _located(folder, c.strip(), True) for a, b, c in parts)
            is_path = ours in self.paths or ours in _SOURCES
            return _located(folder, value, ours in _SOURCES) if is_path else value

        return {
            ours: [(label, moved(ours, value)) for label, value in found]
            for ours, found in settings.items()
        }

    def _given(self, entry: Entry) -> list[Given]:
        key, value = entry.key.replace("_", "-").removeprefix("--"), entry.value
        place = f"{entry.place}: " if entry.place else ""
        name = f"--{key}" if f"--{key}" in self._flags else f"-{key}"
        if name not in self._flags:
            raise CommandError(place + self._unknown(entry.key, key))
        label, flag = place + entry.key, self._flags[name]
        if flag.values == "none":
            if (is_on := _SWITCH_WORDS.get(str(value or False).lower())) is None:
                raise CommandError(f"{label}: give true or false")
            opposite = f"--{key[3:]}" if key.startswith("no-") else f"--no-{key}"
            if not is_on:
                flag = self._flags.get(opposite) or _unset(flag)
            return [Given(label, [], flag)]
        if value is None:
            # A key that is missing must not turn authentication off.
            if wanted := {"--api-key": "a key", "--api-keys-file": "a file"}.get(name):
                raise CommandError(f"{label}: give {wanted}, or remove the line")
            return [Given(label, [], _unset(flag, "1"))]
        if name in _ADAPTER_LISTS and isinstance(value, dict):
            value = [f"{adapter}={source}" for adapter, source in value.items()]
        if isinstance(value, dict) and name in self._own:
            raise CommandError(f"{label}: give one value, not keys and values")
        is_list = isinstance(value, list) and name not in _JSON_LISTS
        texts = list(map(_text, value if is_list and isinstance(value, list) else [value]))
        if not all(text.isprintable() or text.lstrip().startswith("{") for text in texts):
            raise CommandError(f"{label}: the value must be one line of printable text")
        if not texts and (name in self._repeatable or flag.values == "many"):
            return []
        if name in self._repeatable:
            return [Given(label, [text], flag) for text in texts]
        if name in _COMMA_LISTS:
            texts = [",".join(texts)]
        if len(texts) != 1 and flag.values == "one":
            raise CommandError(f"{label}: give one value, not a list")
        return [Given(label, texts, flag)]

    def _unknown(self, written: str, key: str) -> str:
        known = [name.lstrip("-") for name in self._flags] + ["models"] * (key != "models")
        close = difflib.get_close_matches(key[:100].lower(), known, 1, 0.7)
        fix = f"did you mean {close[0]}?" if close else "--help lists the flags"
        return f"there is no setting {written[:100]!r}; {fix}"


def _text(value: Value) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _unset(flag: vllm.Flag, *sample: str) -> vllm.Flag:
    """A flag that puts what this one would set back to the default."""
    try:
        meaning = flag.translate(*sample)
    except ValueError:
        meaning = {}
    return vllm.Flag(lambda: {} if isinstance(meaning, str) else dict.fromkeys(meaning), "none")


def _located(folder: Path, text: str, may_be_hub_id: bool) -> str:
    """vLLM's files count on the working directory, so what exists only there is left alone."""
    # Unlike pathlib's, these functions do not raise on an unknown user, or on a name too long.
    expanduser, exists = os.path.expanduser, os.path.exists
    if not text or text.startswith("~"):
        return expanduser(text)
    is_hub_id = may_be_hub_id and not text.startswith(".")
    beside = str(folder / text)
    return beside if exists(beside) or not (is_hub_id or exists(text)) else text
