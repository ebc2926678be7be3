"""One run of `shardline batch`, from the input to the summary."""

import asyncio
import contextlib
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvloop
from tqdm import tqdm

from shardline._errors import CommandError
from shardline._offline.batch import lines
from shardline._offline.batch.backlog import Backlog, Origin
from shardline._offline.batch.feeder import Feeder, Reply
from shardline._offline.batch.results import Results
from shardline._offline.server import PrivateServer
from shardline_router.core.errors import excerpt
from shardline_router.runtime.open_files import raise_open_file_limit

_LOG_SECONDS = 30  # between lines of progress, where there is no terminal for a bar
_LOGGED_FAILURES = 10
_USUAL_CAPACITY = 128  # for a server that does not give its limit

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchOptions:
    input: Path
    output: Path
    retry_failed: bool
    retry_timeout: float
    concurrency: int | None
    priority: int | None
    has_bar: bool
    server_flags: Mapping[str, object]  # for a private server, which runs if there is no `url`
    url: str | None
    key: str
    model: str | None  # replaces that of every line


def run(options: BatchOptions) -> int:
    """Returns the number of lines that have failed, in this run or an earlier one."""
    _check_paths(options.input, options.output)
    raise_open_file_limit()  # Each open request has a socket.
    try:
        with (
            contextlib.closing(Results(options.output)) as results,
            contextlib.closing(Backlog(lines.read(options.input))) as backlog,
        ):
            results.resume(backlog, options.retry_failed)
            _Job(options, backlog, results).run()
            return results.failed
    except sqlite3.OperationalError as error:
        raise CommandError(
            f"cannot keep a temporary copy of the input: {error}; set $TMPDIR to a folder with room"
        ) from None


def _check_paths(input: Path, output: Path) -> None:
    try:
        found = input.stat()
    except OSError as error:
        raise CommandError(f"cannot read --input {input}: {error.strerror}") from None
    with contextlib.suppress(OSError):
        if input.is_file() and os.path.samestat(found, output.stat()):
            raise CommandError(f"--output {output} is the input; name another file")


class _Job:
    def __init__(self, options: BatchOptions, backlog: Backlog, results: Results) -> None:
        self._options, self._backlog, self._results = options, backlog, results
        self._started = 0.0  # when the first request left
        self._prompt_tokens = self._generated_tokens = self._logged_failures = 0

    @property
    def _done(self) -> int:
        return self._results.succeeded + self._results.failed

    def run(self) -> None:
        options, total = self._options, self._backlog.total
        if self._done:
            log.info("%d of %d lines have results already", self._done, total)
        for origin, error in self._backlog.bad_lines():
            self._add(origin, None, error)
        if self._done == total:
            return self._report("finished")
        with contextlib.ExitStack() as stack:
            url, key, check = options.url, options.key, lambda: None
            if not url:
                log.info("loading the model, for %d lines", total - self._done)
                server = stack.enter_context(PrivateServer(options.server_flags))
                url, key, check = server.url, server.key, server.check
            try:
                uvloop.run(self._feed(url, key, check))
            finally:
                if self._started:
                    is_done = self._done == total
                    self._report("finished" if is_done else "stopped; run it again to go on")

    async def _feed(self, url: str, key: str, check: Callable[[], None]) -> None:
        options = self._options
        async with contextlib.aclosing(Feeder(url, key, options.retry_timeout, check)) as feeder:
            model = self._model(await _served_names(feeder, url))
            capacity = await feeder.capacity() or _USUAL_CAPACITY
            concurrency = options.concurrency or max(1, capacity // 2 if options.url else capacity)
            self._started = time.monotonic()
            progress = asyncio.create_task(self._show_progress())
            try:
                await feeder.run(self._requests(model), concurrency, self._on_reply)
            finally:
                progress.cancel()
                await asyncio.wait([progress])

    def _model(self, served: list[str]) -> str | None:
        """The model that replaces every line's, if any. A name that would fail all is refused."""
        given = self._options.model
        names = [given] if given else self._backlog.models()
        first = None
        for name in names:
            if name in served:
                return given
            first = first or name
        if first is None:
            return None
        if len(served) == 1 and not self._options.url:
            log.warning("the input names %s; running it on %s", excerpt(first), served[0])
            return served[0]
        fix = "pick one with --model-id" if self._options.url else "see --served-model-name"
        raise CommandError(
            f"{excerpt(first)} is not served, only {excerpt(', '.join(served))}; {fix}"
        )

    def _requests(self, model: str | None) -> Iterator[tuple[Origin, str, dict[str, Any]]]:
        for origin, path, body in self._backlog.requests():
            if model:
                body["model"] = model
            if self._options.priority is not None and body.get("priority") is None:
                body["priority"] = self._options.priority
            if path == "/v1/responses" and body.get("store") is None:
                body["store"] = False  # or they would push everyone else's out of the store
            yield origin, path, body

    def _on_reply(self, origin: Origin, reply: Reply) -> None:
        response = {"status_code": reply.status, "request_id": reply.request_id, "body": reply.body}
        self._add(origin, response, reply.error if reply.status >= 400 else None)
        with contextlib.suppress(AttributeError, KeyError, TypeError):  # Not all replies have it.
            usage = reply.body["usage"]
            self._prompt_tokens += usage.get("prompt_tokens") or usage.get("input_tokens", 0)
            self._generated_tokens += usage.get("completion_tokens") or usage.get(
                "output_tokens", 0
            )

    def _add(
        self, origin: Origin, response: dict[str, Any] | None, error: dict[str, Any] | None
    ) -> None:
        self._results.add(origin, response, error)
        if error and self._logged_failures < _LOGGED_FAILURES:
            self._logged_failures += 1
            log.warning("line %d failed: %s", origin.number, excerpt(error["message"]))

    async def _show_progress(self) -> None:
        has_bar = self._options.has_bar
        with tqdm(
            total=self._backlog.total, initial=self._done, unit="line", smoothing=0,
            leave=False, disable=not has_bar,
        ) as bar:  # fmt: skip
            while True:
                await asyncio.sleep(0.5 if has_bar else _LOG_SECONDS)
                if has_bar:
                    bar.set_postfix_str(f"{self._results.failed} failed", refresh=False)
                    bar.update(self._done - bar.n)
                else:
                    self._report("running")

    def _report(self, state: str) -> None:
        fields: dict[str, float] = {
            "succeeded": self._results.succeeded,
            "failed": self._results.failed,
            "left": self._backlog.total - self._done,
        }
        if self._started:
            seconds = time.monotonic() - self._started
            fields |= {
                "seconds": round(seconds, 2),
                "prompt_tokens": self._prompt_tokens,
                "generated_tokens": self._generated_tokens,
                "tokens_per_second": round(self._generated_tokens / seconds, 1),
            }
        log.info("%s", state, extra={"fields": fields})


async def _served_names(feeder: Feeder, url: str) -> list[str]:
    reply = await feeder.call("/v1/models")
    try:
        return [str(model["id"]) for model in reply.body["data"]]
    except (KeyError, TypeError):
        raise CommandError(f"{url} lists no models at /v1/models: {reply}") from None
