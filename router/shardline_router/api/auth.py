"""Finds out whose key a call has, for HTTP and gRPC alike, and follows changes to the keys."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from shardline_router.api import keys_file
from shardline_router.api.keys_file import KeysFile, KeysFileError, digest
from shardline_router.api.options import ApiOptions
from shardline_router.core.errors import ErrorKind, RequestError
from shardline_router.core.tenants import DEFAULT_TENANT, Tenant

_POLL_SECONDS = 1.0
_SETTLE_SECONDS = 0.25  # A file that changes again within this time is still being written.

log = logging.getLogger(__name__)


class Keys:
    """The keys of --api-key, --api-keys-file and the admin API.

    They are looked up by their SHA-256, so the time that takes says nothing of how close a guess
    was.
    """

    def __init__(self, options: ApiOptions) -> None:
        self._options = options
        self._name_watchers: list[Callable[[set[str]], None]] = []
        self._admins = {digest(options.admin_key): DEFAULT_TENANT} if options.admin_key else {}
        self._contents: bytes | str = b""  # as last read, or why that failed
        file = KeysFile()
        if path := options.keys_file:
            self._contents = keys_file.read(path)
            file = keys_file.parse(path, self._contents, options.key)
        self._use(file)

    def tenant(self, headers: Mapping[str, str], key_name: str) -> Tenant | None:
        """Who sent the call, or None if it lacks the key that is named: "API" or "admin"."""
        if key_name == "API" and not self._options.requires_key:
            return DEFAULT_TENANT
        tenants = self._admins if key_name == "admin" else self._tenants
        return next(filter(None, map(tenants.get, _digests(headers))), None)

    def may_see_usage(self, headers: Mapping[str, str]) -> bool:
        return not self._metrics_keys or not self._metrics_keys.isdisjoint(_digests(headers))

    def watch_names(self, watcher: Callable[[set[str]], None]) -> None:
        """If there is a file, passes the tenants' names to `watcher`, now and after each change."""
        if self._options.keys_file:
            self._name_watchers.append(watcher)
            watcher(self._names)

    async def follow_file(self) -> None:
        """Applies each change to the file, until it is cancelled.

        It compares contents. Unlike inotify or a time stamp, that works whether the file is
        rewritten, renamed or behind a swapped symlink, and on any file system.
        """
        while path := self._options.keys_file:
            await asyncio.sleep(_POLL_SECONDS)
            if (contents := await asyncio.to_thread(_contents, path)) != self._contents:
                await asyncio.sleep(_SETTLE_SECONDS)
                if contents == await asyncio.to_thread(_contents, path):
                    self._contents = contents
                    await self._reload(path, contents)

    async def _reload(self, path: Path, contents: bytes | str) -> None:
        try:
            if isinstance(contents, str):
                raise KeysFileError(contents)
            self._use(await asyncio.to_thread(keys_file.parse, path, contents, self._options.key))
        except KeysFileError as error:
            log.error("the API keys stay as they were: %s", error)
        except Exception as error:  # If this task ended, no key could be revoked any more.
            log.error("the API keys stay as they were: %s caused %s", path, type(error).__name__)

    def _use(self, file: KeysFile) -> None:
        tenants = dict(file.tenants)
        named = {tenant.name: tenant for tenant in tenants.values()}
        if key := self._options.key:  # An entry with this tenant's name gives it settings.
            tenants[digest(key)] = named.setdefault(DEFAULT_TENANT.name, DEFAULT_TENANT)
        self._tenants = {
            key: replace(tenant, has_neighbours=len(named) > 1) for key, tenant in tenants.items()
        }
        self._metrics_keys, self._names = file.metrics_keys, set(named)
        for watcher in self._name_watchers:
            watcher(self._names)
        if path := self._options.keys_file:
            level = logging.INFO if self._tenants else logging.WARNING
            log.log(level, "API keys in %s: %d", path, len(file.tenants))


def unauthenticated(key_name: str) -> RequestError:
    return RequestError(
        ErrorKind.UNAUTHENTICATED, f"send the {key_name} key, as `authorization: Bearer KEY`"
    )


def _digests(headers: Mapping[str, str]) -> list[bytes]:
    """Anthropic's clients send `x-api-key`, and some send an unrelated bearer token beside it."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = (headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else "")
    return [digest(key.strip().encode("latin-1", "replace")) for key in given if key]


def _contents(path: Path) -> bytes | str:
    """The file's bytes, or why it cannot be read."""
    try:
        return keys_file.read(path)
    except KeysFileError as error:
        return str(error)
