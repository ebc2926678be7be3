"""Loads, names and unloads adapters."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from shardline_router.adapters import sources
from shardline_router.adapters.adapter import Adapter, CopyError
from shardline_router.core import limits
from shardline_router.core.errors import ErrorKind, RequestError, StartupError, excerpt, invalid
from shardline_router.core.loading import AdapterRecord

_NAME = re.compile(r"[\w.:/@+-]{1,128}", re.ASCII)
_DEFAULT_BYTES = 1 << 30

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdapterOptions:
    listed: Mapping[str, str] = field(default_factory=dict)  # the source of each, by name
    memory_bytes: int | None = None
    admin_key: bytes = b""
    folder: Path | None = None  # the only local folder that the admin API may load from
    # What the router had before it was restarted. These take the place of `listed`.
    previous: Sequence[AdapterRecord] | None = None


class AdapterHolder(Protocol):
    """A ready replica, whose shards must have every live adapter."""

    async def load(self, adapter: Adapter) -> None:
        """Sets the adapter's `info` or `refusal`, unless the replica is lost."""

    def drop(self, adapter: Adapter) -> None: ...


class AdapterRegistry:
    """An adapter is *live* while it has a name, or a call is `holding` it. So a request finishes
    on the adapter that it began with, even if that is unloaded or replaced in the meantime."""

    def __init__(
        self,
        options: AdapterOptions,
        base_name: str,
        replicas: Callable[[], Sequence[AdapterHolder]],
    ) -> None:
        self.options, self._base_name, self._replicas = options, base_name, replicas
        self.named: dict[str, Adapter] = {}
        self._load_lock = asyncio.Lock()
        self._records: dict[str, AdapterRecord] = {}
        if options.previous is None:
            for name, source in options.listed.items():
                self._add_listed(name, source)
        for record in options.previous or ():
            self._add_again(record)
        self.live = list(self.named.values())  # every ready replica has these
        largest = max((adapter.file_bytes for adapter in self.live), default=0)
        wanted = options.memory_bytes or max(_DEFAULT_BYTES, 4 * largest)
        self.memory_bytes = wanted if self.live or options.admin_key else 0

    @property
    def capacity(self) -> int:
        """How many weights the adapter pool holds, at 16 bits each."""
        return self.memory_bytes // 2

    @property
    def records(self) -> list[AdapterRecord]:
        return list(self._records.values())

    def misfit(self, adapters: Sequence[Adapter]) -> str | None:
        """Why these adapters cannot be on the device together, or None if they can."""
        if (num_values := sum(adapter.num_values for adapter in adapters)) <= self.capacity:
            return None
        needed, available = num_values / 2**19, self.capacity / 2**19
        return f"needs {needed:,.1f} MiB, but --adapter-memory is {available:,.1f}; raise it"

    def get(self, name: str, field: str) -> Adapter:
        if name not in self.named:
            known = ", ".join([self._base_name, *self.named])
            raise RequestError(
                ErrorKind.NOT_FOUND,
                f"{excerpt(name)} is not served here; use {excerpt(known)}",
                field,
            )
        return self.named[name]

    @contextlib.contextmanager
    def holding(self, adapters: set[Adapter]) -> Iterator[None]:
        for adapter in adapters:
            adapter.users += 1
        try:
            yield
        finally:
            for adapter in adapters:
                adapter.users -= 1
                self._drop_if_unused(adapter)

    async def load(self, name: str, source: str, replace: bool) -> Adapter:
        """The name takes effect only once every ready replica has accepted the adapter."""
        self._check_name(name)
        async with self._load_lock:
            if name in self.named and not replace:
                raise RequestError(
                    ErrorKind.CONFLICT, f"{name!r} is loaded already; ask to replace it", "name"
                )
            if name not in self.named and len(self.named) >= limits.MAX_ADAPTERS:
                raise RequestError(
                    ErrorKind.OVERLOADED, f"{limits.MAX_ADAPTERS} adapters are loaded; unload one"
                )
            adapter = await asyncio.to_thread(self._fetch, name, source)
            self.live.append(adapter)
            with self.holding({adapter}):
                await asyncio.gather(*(replica.load(adapter) for replica in self._replicas()))
                if reason := adapter.refusal or self.misfit([adapter]):
                    raise invalid("source", f"is refused: {reason}")
                if not adapter.info.kind:
                    raise RequestError(
                        ErrorKind.UNAVAILABLE, "no replica is ready; try again shortly"
                    )
                if name in self.named:
                    self.unload(name)
                self._name(adapter, source, is_listed=False)
        return adapter

    def unload(self, name: str) -> None:
        self.get(name, "name")
        del self._records[name]
        self._drop_if_unused(self.named.pop(name))

    def close(self) -> None:
        for adapter in self.live:
            adapter.close()

    def _name(self, adapter: Adapter, source: str, is_listed: bool) -> None:
        name = adapter.name
        self.named[name] = adapter
        self._records[name] = AdapterRecord(name, source, is_listed, adapter.digest.hex())

    def _add_listed(self, name: str, source: str) -> None:
        try:
            self._check_name(name)
            self._name(Adapter(name, sources.find(source, anywhere=True)), source, is_listed=True)
        except RequestError as error:
            raise StartupError(f"the adapter name {name!r} {error.reason}") from None
        except CopyError as error:
            raise StartupError(f"the adapter {name!r} is not loaded: {error}") from None
        except (sources.SourceError, OSError) as error:
            raise StartupError(f"the adapter {name}={source} {error}") from None

    def _add_again(self, record: AdapterRecord) -> None:
        """Leaves out an adapter whose files are gone or have changed, so that the rest serve."""
        name, source, is_listed, digest = record
        try:
            adapter = Adapter(name, sources.find(source, self.options.folder, anywhere=is_listed))
        except (sources.SourceError, CopyError, OSError) as error:
            return log.error("the adapter %r is left out: %s %s", name, excerpt(source), error)
        if adapter.digest.hex() != digest:
            adapter.close()
            return log.error("the adapter %r is left out: its files have changed", name)
        self._name(adapter, source, is_listed)

    def _fetch(self, name: str, source: str) -> Adapter:
        try:
            files = sources.find(source, self.options.folder)
            max_bytes = 8 * self.memory_bytes + 2**24
            if sum(path.stat().st_size for path in files.values()) > max_bytes:
                raise sources.SourceError(
                    f"has more than {max_bytes} bytes; raise --adapter-memory"
                )
            return Adapter(name, files)
        except sources.SourceError as error:
            raise invalid("source", f"{excerpt(source)} {error}") from None
        except CopyError as error:
            raise RequestError(ErrorKind.UNAVAILABLE, f"the router {error}") from None
        except OSError as error:
            raise invalid(
                "source", f"{excerpt(source)} cannot be copied: {error.strerror}"
            ) from None

    def _check_name(self, name: str) -> None:
        if not _NAME.fullmatch(name) or name == self._base_name:
            raise invalid(
                "name", "must be 1 to 128 letters, digits or ._:/@+-, and not the model's own"
            )

    def _drop_if_unused(self, adapter: Adapter) -> None:
        if not adapter.users and self.named.get(adapter.name) is not adapter:
            self.live.remove(adapter)
            for replica in self._replicas():
                replica.drop(adapter)
            adapter.close()
