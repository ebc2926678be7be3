"""Reads and checks the YAML file of --api-keys-file.

A mistake can put a key anywhere in the file, so no message quotes any of its text.
"""

import contextlib
import difflib
import hashlib
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import yaml

from shardline_router.core.errors import StartupError
from shardline_router.core.limits import MAX_COUNT, MAX_KEYS, MAX_KEYS_FILE_BYTES, Range
from shardline_router.core.tenants import Tenant

N = TypeVar("N", int, float)

_KEY_FORMS = {
    "key": (re.compile(r"[ -~]{1,1024}"), "1 to 1024 printable ASCII characters"),
    "key_sha256": (re.compile(r"[0-9a-fA-F]{64}"), "the 64 hex digits of the key's SHA-256"),
}
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")
_ENTRY_FIELDS = ("name", *_KEY_FORMS, "weight", "max_open_requests", "priority_ceiling")
_WEIGHTS, _PRIORITIES = Range(0.001, 1000), Range(-MAX_COUNT - 1, MAX_COUNT)
_NULL = "tag:yaml.org,2002:null"


class KeysFileError(StartupError):
    """The message names the file, the line and the fix."""


@dataclass(frozen=True)
class KeysFile:
    """Keys are held only as their digests."""

    tenants: dict[bytes, Tenant] = field(default_factory=dict, repr=False)
    metrics_keys: frozenset[bytes] = field(default=frozenset(), repr=False)


def digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def read(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for a writer.
            raise KeysFileError(f"--api-keys-file {path} must be a regular file")
        with path.open("rb") as file:
            data = file.read(MAX_KEYS_FILE_BYTES + 1)
    except OSError as error:
        raise KeysFileError(f"--api-keys-file {path}: {error.strerror}") from None
    if len(data) > MAX_KEYS_FILE_BYTES:
        raise KeysFileError(
            f"--api-keys-file {path} is larger than {MAX_KEYS_FILE_BYTES >> 10} KiB"
        )
    return data


def parse(path: Path, data: bytes, api_key: bytes) -> KeysFile:
    """`api_key` is that of --api-key, or empty. The file may not repeat it."""
    try:
        # Composing builds no objects and expands no aliases, so a key of 0123 or `no` stays text.
        # It also handles a BOM, and UTF-16. JSON may be indented with tabs, which YAML forbids.
        root = yaml.compose(data.replace(b"\t", b" "), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise KeysFileError(
            f"{path}:{line}: not valid YAML; indent with spaces, put keys in quotes, and close "
            "every quote and bracket"
        ) from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise KeysFileError(f"--api-keys-file {path} is not text in UTF-8 or UTF-16") from None
    except RecursionError:
        raise KeysFileError(f"--api-keys-file {path} is nested too deeply") from None
    if root is None:
        raise KeysFileError(f"--api-keys-file {path} is empty; to admit nobody, write `keys: []`")
    return _Reader(path, api_key).document(root)


class _Reader:
    def __init__(self, path: Path, api_key: bytes) -> None:
        self._path, self._entry = path, ""
        self._owners = {digest(api_key): "--api-key"} if api_key else {}  # where each key was seen

    def document(self, root: yaml.Node) -> KeysFile:
        fields = self._fields(root, ("keys", "metrics_key"))
        entries = fields.get("keys")
        # Deleting the last entry leaves `keys:` with no value, and must revoke that key too.
        if not entries or not (isinstance(entries, yaml.SequenceNode) or entries.tag == _NULL):
            raise self._error(entries or root, "`keys` must list entries that start with `- name:`")
        metrics_keys = frozenset(self._digests(fields, "metrics_key", "key"))
        tenants: dict[bytes, Tenant] = {}
        first_entries: dict[str, tuple[Tenant, int]] = {}
        for number, node in enumerate(entries.value if entries.tag != _NULL else (), 1):
            self._entry = f"entry {number}"
            fields = self._fields(node, _ENTRY_FIELDS)
            tenant = self._tenant(node, fields)
            first, first_number = first_entries.setdefault(tenant.name, (tenant, number))
            if tenant != first:
                raise self._error(
                    node,
                    f"it has the name of entry {first_number}, but other settings; make them the "
                    "same, or list both keys in one entry, as `key: [OLD, NEW]`",
                )
            digests = [one for form in _KEY_FORMS for one in self._digests(fields, form, form)]
            if not digests:
                raise self._error(node, "give it a `key` or a `key_sha256`")
            tenants |= dict.fromkeys(digests, tenant)
            if len(tenants) > MAX_KEYS:
                raise self._error(node, f"the file may have at most {MAX_KEYS} keys")
        return KeysFile(tenants, metrics_keys)

    def _fields(self, node: yaml.Node, known: Sequence[str]) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, f"expected fields such as `{known[0]}:`")
        fields: dict[str, yaml.Node] = {}
        for label, value in node.value:
            name = _text(label).lower().replace("-", "_")
            if name not in known:
                close = difflib.get_close_matches(name[:100], known, 1)
                fix = f"did you mean `{close[0]}`?" if close else f"use {', '.join(known)}"
                raise self._error(label, f"unknown field; {fix}")
            if name in fields:
                raise self._error(label, f"`{name}` is given twice; keep one")
            fields[name] = value
        return fields

    def _tenant(self, node: yaml.Node, fields: dict[str, yaml.Node]) -> Tenant:
        def number(name: str, kind: Callable[[str], N], allowed: Range) -> N | None:
            if name not in fields or fields[name].tag == _NULL:
                return None
            with contextlib.suppress(ValueError):
                if allowed.holds(value := kind(_text(fields[name]))):
                    return value
            noun = "a whole number" if kind is int else "a number"
            raise self._error(fields[name], f"`{name}` must be {noun} that is {allowed}")

        if "name" not in fields or not _NAME.fullmatch(name := _text(fields["name"])):
            raise self._error(
                fields.get("name", node),
                "`name` must be 1 to 64 ASCII letters, digits and _.@-, and start with a letter "
                "or digit",
            )
        return Tenant(
            name,
            number("weight", float, _WEIGHTS) or 1.0,
            number("max_open_requests", int, Range(1, MAX_COUNT)),
            # Requests have priority 0 by default, so nobody goes before them unless allowed to.
            number("priority_ceiling", int, _PRIORITIES) or 0,
        )

    def _digests(self, fields: dict[str, yaml.Node], name: str, form: str) -> Iterator[bytes]:
        """Reads a field that holds one key, or a list of them."""
        if (given := fields.get(name)) is None:
            return
        pattern, description = _KEY_FORMS[form]
        for node in given.value if isinstance(given, yaml.SequenceNode) else [given]:
            if not pattern.fullmatch(text := _text(node)):
                raise self._error(node, f"`{name}` must be {description}, in quotes")
            found = digest(text.encode()) if form == "key" else bytes.fromhex(text)
            if found == digest(b""):  # The hash of an unset variable would admit everyone.
                raise self._error(node, f"`{name}` is the hash of an empty key; hash the real one")
            if owner := self._owners.get(found):
                raise self._error(node, f"this key is also that of {owner}; use each key once")
            self._owners[found] = self._entry or f"`{name}`"
            yield found

    def _error(self, node: yaml.Node, reason: str) -> KeysFileError:
        entry = self._entry and f"{self._entry}: "
        return KeysFileError(f"{self._path}:{node.start_mark.line + 1}: {entry}{reason}")


def _text(node: yaml.Node) -> str:
    """Empty for anything but a plain value. YAML reads a leading `!` as the start of a tag."""
    is_plain = isinstance(node, yaml.ScalarNode) and node.tag.startswith("tag:yaml.org,")
    return str(node.value).strip() if is_plain and node.tag != _NULL else ""
