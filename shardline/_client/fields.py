"""Turns Python values into protobuf fields, with errors that name the argument.

Each `path` says where the caller put a value, such as `tools[0].name`.
"""

import difflib
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from shardline._client.errors import excerpt, invalid, must_be

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_TYPE_NAMES = {
    FieldDescriptor.TYPE_STRING: "a string of valid Unicode",
    FieldDescriptor.TYPE_BOOL: "True or False",
    FieldDescriptor.TYPE_FLOAT: "a number",
    FieldDescriptor.TYPE_INT32: "an integer that fits in 32 bits",
    FieldDescriptor.TYPE_UINT64: "an integer from 0 to 2**64 - 1",
}


def build(kind: type[M], fields: Mapping[Any, Any], path: str = "") -> M:
    """Like `kind(**fields)`. A field that is None stays unset."""
    message, known = kind(), kind.DESCRIPTOR.fields_by_name
    for name, value in fields.items():
        if not isinstance(name, str) or name not in known:
            raise unknown(name, known, path)
        set_field(message, name, value, f"{path}.{name}" if path else name)
    return message


def set_field(message: Message, name: str, value: Any, path: str) -> None:
    field = message.DESCRIPTOR.fields_by_name[name]
    if field.is_repeated and isinstance(value, str):
        value = [value]  # Protobuf would take each character as an entry.
    try:
        message.MergeFrom(type(message)(**{name: value}))
    except Exception:  # Protobuf's back ends raise many kinds, and so may the value's own methods.
        raise must_be(path, _describe(field), value) from None


def unknown(name: object, known: Iterable[str], path: str) -> Exception:
    close = difflib.get_close_matches(name, list(known), 1) if isinstance(name, str) else []
    hint = f"; did you mean `{close[0]}`?" if close else ""
    if path:
        return invalid(path, f"has the unknown key {excerpt(name)}{hint}")
    return invalid(str(name), f"is not an option of this call{hint}")


def _describe(field: Any) -> str:
    inner = field.message_type
    if inner and inner.GetOptions().map_entry:
        key, value = map(_describe, inner.fields)
        return f"a dict, with each key {key} and each value {value}"
    one = _TYPE_NAMES.get(field.type) or f"a {(inner or field.enum_type).name}"
    return f"a list, with each entry {one}" if field.is_repeated else one


def as_list(value: Any, path: str, expected: str = "a list") -> list[Any]:
    if isinstance(value, str | Mapping) or is_model(value):
        raise must_be(path, expected, value)
    try:
        return list(value)
    except TypeError:
        raise must_be(path, expected, value) from None


def convert_each(convert: Callable[[Any, str], T], values: Any, path: str) -> list[T]:
    values = [] if values is None else as_list(values, path)
    return [convert(value, f"{path}[{index}]") for index, value in enumerate(values)]


def as_dict(value: Any, path: str) -> dict[Any, Any]:
    """Copies a dict or a pydantic object, without the keys whose value is None."""
    if is_model(value):
        value = value.model_dump(by_alias=True)
    if not isinstance(value, Mapping):
        raise must_be(path, "a dict", value)
    return {key: entry for key, entry in value.items() if entry is not None}


def is_model(value: object) -> bool:
    """Whether it is an object of a pydantic model, such as a message of the openai package."""
    return hasattr(type(value), "model_dump")


def json_text(value: Any, path: str) -> str:
    """Returns a value's JSON. A string is taken to be JSON already."""
    try:
        if not isinstance(value, str):
            value = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain)
        value.encode()  # refuses a lone surrogate
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(path, f"cannot be written as JSON: {error}") from None
    return str(value)


def _plain(value: Any) -> Any:
    if is_model(value):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds {excerpt(value)}")


def schema_text(value: Any, path: str) -> str:
    """Returns the JSON of a schema, which may be given as a pydantic model or TypeAdapter."""
    if make := getattr(value, "model_json_schema", None) or getattr(value, "json_schema", None):
        try:
            value = make()
        except Exception as error:
            raise invalid(path, f"has no JSON schema: {error}") from error
    if not isinstance(value, str | Mapping):
        raise must_be(path, "a JSON schema as a dict or as text, or a pydantic model", value)
    return json_text(value, path)
