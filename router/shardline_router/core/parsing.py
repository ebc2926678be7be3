"""Estimates what a request will cost to parse, and refuses one with too many objects.

A parser holds the GIL until it is done, and a few bytes of input can become an object of a hundred
bytes. A limit on the request's size alone would therefore bound neither time nor memory.
"""

from typing import Any

from google.protobuf.message import DecodeError, Message
from pydantic_core import from_json

from shardline_router.core.limits import MAX_REQUEST_OBJECTS

_SEND_LESS = "send fewer messages, tools or prompts in one request, or smaller schemas"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[{:'))
_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5  # protobuf's wire types


def parsed_bytes(data: bytes | bytearray) -> int:
    """Estimates the memory of this JSON as Python objects, including copies of its text.

    Punctuation inside strings counts too, because a string may hold JSON that is parsed later.
    """
    return 8 * len(data) + 200 * sum(map(data.count, b"[{:")) + 40 * data.count(b",")


def load_json(text: str | bytes) -> Any:
    """Raises ValueError if the JSON is invalid or has too many objects."""
    data = text.encode() if isinstance(text, str) else text
    if len(data) > MAX_REQUEST_OBJECTS and _count_json_objects(data) > MAX_REQUEST_OBJECTS:
        raise ValueError(
            f"it may have at most {MAX_REQUEST_OBJECTS} arrays, objects and keys; {_SEND_LESS}"
        )
    return from_json(data)


def _count_json_objects(data: bytes) -> int:
    """Counts each `[`, `{` and `:` outside strings, with no Python loop over the bytes."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    return sum(map(len, structure.split(b'"')[::2]))


def parsed_message_bytes(data: bytes, message_type: type[Message]) -> int:
    """Like `parsed_bytes`, for a serialized protobuf message, whose strings may hold JSON.

    Raises DecodeError if it has too many fields, nested ones included.
    """
    count, packed_bytes, messages = 0, 0, [(message_type.DESCRIPTOR, 0, len(data))]
    binary_discount = 0
    while messages:
        descriptor, at, end = messages.pop()
        while at < end:
            if (count := count + 1) > MAX_REQUEST_OBJECTS:
                raise DecodeError(
                    f"it may have at most {MAX_REQUEST_OBJECTS} fields and entries; {_SEND_LESS}"
                )
            tag, at = _varint(data, at)
            wire_type = tag & 7
            if wire_type == _VARINT:
                _, at = _varint(data, at)
            elif wire_type == _LENGTH_DELIMITED:
                length, at = _varint(data, at)
                field = descriptor.fields_by_number.get(tag >> 3 & 0x1FFFFFFF)
                if field and field.message_type:
                    messages.append((field.message_type, at, min(at + length, end)))
                elif field and field.type == field.TYPE_BYTES:
                    # An image is never parsed as JSON. It is only copied: into the message, and
                    # from there into a `bytes`.
                    content = data[at : min(at + length, end)]
                    binary_discount += parsed_bytes(content) - 2 * len(content)
                elif field and field.type != field.TYPE_STRING:
                    packed_bytes += min(length, end - at)
                at += length
            elif wire_type in (_FIXED64, _FIXED32):
                at += 8 if wire_type == _FIXED64 else 4
            else:
                raise DecodeError("it has a field of an unknown wire type")
    # Each field becomes an object, and so does each packed token id of a byte or two.
    return parsed_bytes(data) - binary_discount + 128 * count + 16 * packed_bytes


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Returns the value, and the offset that follows it."""
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError("it is cut off")
