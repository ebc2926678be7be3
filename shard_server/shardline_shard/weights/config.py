import json
import math
from pathlib import Path
from typing import Any, TypeVar

from shardline_shard.errors import LoadError

T = TypeVar("T")


class Config:
    """A JSON object from a checkpoint, whose errors name the file and the key."""

    def __init__(self, values: dict[str, Any], source: str) -> None:
        self.values = values
        self.source = source

    @classmethod
    def read(cls, path: Path) -> "Config":
        try:
            values = json.loads(path.read_bytes())  # from bytes, json accepts a byte-order mark
        except OSError as error:
            raise LoadError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise LoadError(f"{path} is not valid JSON ({error}); download it again") from None
        if not isinstance(values, dict):
            raise LoadError(f"{path} must hold a JSON object")
        return cls(values, str(path))

    def find(self, kind: type[T], *keys: str) -> T | None:
        """The value of the first of these keys that is there and not null."""
        for key in keys:
            value: Any = self.values.get(key)
            if value is None:
                continue
            if kind is float and type(value) is int:
                value = float(value)
            if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
                raise self.error(f"`{key}` must be of type {kind.__name__}, not {value!r}")
            found: T = value
            return found
        return None

    def get(self, key: str, default: T) -> T:
        value = self.find(type(default), key)
        return default if value is None else value

    def size(self, *keys: str, default: int | None = None) -> int:
        value = self.find(int, *keys)
        value = default if value is None else value
        if value is None or value <= 0:
            raise self.error(f"`{keys[0]}` must be a positive integer, not {value}")
        return value

    def section(self, *keys: str) -> "Config":
        return Config(self.find(dict, *keys) or {}, self.source)

    def numbers(self, key: str, count: int) -> list[float]:
        values = self.find(list, key) or []
        if len(values) != count or not all(type(v) in (int, float) and v > 0 for v in values):
            raise self.error(f"`{key}` must be {count} positive numbers")
        return [float(value) for value in values]

    def with_defaults(self, **defaults: Any) -> "Config":
        """transformers leaves out what equals its family's default, but does write a null."""
        return Config(defaults | self.values, self.source)

    def require(self, **implemented: Any) -> None:
        """Refuses settings that would change the output, unless they have this one value."""
        for key, value in implemented.items():
            if self.values.get(key) not in (None, value):
                raise self.error(f"`{key}` {self.values[key]!r} is not supported, only {value!r}")

    def error(self, message: str) -> LoadError:
        return LoadError(f"{self.source}: {message}")
