"""Sends requests to a server over HTTP, and keeps its queue full."""

import asyncio
import contextlib
import logging
import random
import socket
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json

from shardline._errors import CommandError
from shardline._offline.batch.backlog import Origin
from shardline_router.core.errors import excerpt

_MAX_OPEN_BYTES = 64 << 20  # of all open requests' bodies
_FIRST_DELAY, _MAX_DELAY, _MAX_RETRY_AFTER = 0.25, 5.0, 600.0
_OUTAGES = (408, 502, 503, 504)
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30)  # A reply may take hours.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reply:
    status: int
    request_id: str
    body: Any

    @property
    def error(self) -> dict[str, Any]:
        """Reads an error in OpenAI's form, or in TEI's, which /rerank has."""
        error = self.body.get("error") if isinstance(self.body, dict) else None
        details = error if isinstance(error, dict) else {"message": error or self.body}
        message, param = str(details.get("message")), details.get("param")
        return {"code": f"http_{self.status}", "message": message, "param": param}

    def __str__(self) -> str:
        return f"status {self.status}, {excerpt(self.error['message'])}"


class Feeder:
    """Retries whatever is no fault of the request. Create it inside the event loop.

    It raises CommandError when going on is pointless: the key is refused, `check` raises, or the
    server has been down for `retry_timeout` seconds.
    """

    def __init__(self, url: str, key: str, retry_timeout: float, check: Callable[[], None]) -> None:
        self._url, self._retry_timeout, self._check = url, retry_timeout, check
        self._last_answer: float | None = None
        self._last_warning = float("-inf")
        headers = {"content-type": "application/json"}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_probing_socket),
            headers=headers | ({"authorization": f"Bearer {key}"} if key else {}),
            timeout=_TIMEOUT,
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def run(
        self,
        requests: Iterable[tuple[Origin, str, dict[str, Any]]],
        concurrency: int,
        on_reply: Callable[[Origin, Reply], None],
    ) -> None:
        open_sequences = open_bytes = 0
        freed = asyncio.Event()

        async def send(origin: Origin, path: str, data: bytes, sequences: int) -> None:
            nonlocal open_sequences, open_bytes
            on_reply(origin, await self.call(path, data))
            open_sequences -= sequences
            open_bytes -= len(data)
            freed.set()

        try:
            async with asyncio.TaskGroup() as tasks:
                for origin, path, body in requests:
                    data, sequences = to_json(body), _sequences(body)
                    while open_sequences and (
                        open_sequences + sequences > concurrency
                        or open_bytes + len(data) > _MAX_OPEN_BYTES
                    ):
                        freed.clear()
                        await freed.wait()
                    open_sequences += sequences
                    open_bytes += len(data)
                    tasks.create_task(send(origin, path, data, sequences))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def call(self, path: str, data: bytes | None = None) -> Reply:
        """Sends a POST, or without `data` a GET, until the server gives a lasting answer."""
        delay, down_since = _FIRST_DELAY, None
        while True:
            retry_after = 0.0
            try:
                reply, retry_after = await self._attempt(path, data)
            except (aiohttp.ClientError, TimeoutError) as error:
                problem = str(error) or type(error).__name__
                if self._last_answer is None:  # probably a mistake in the URL
                    raise CommandError(f"cannot reach {self._url}: {problem}") from None
            else:
                if reply.status in (401, 403):
                    raise CommandError(
                        f"{self._url} refuses the key in $SHARDLINE_API_KEY: {reply}"
                    )
                if 300 <= reply.status < 400:
                    raise CommandError(f"{self._url} redirects; give --url the final address")
                problem = str(reply) if reply.status in _OUTAGES else ""
                if not problem:
                    self._last_answer = time.monotonic()
                    if reply.status != 429:
                        return reply
            down_since = (down_since or time.monotonic()) if problem else None
            if down_since:
                self._on_outage(down_since, problem)
            await asyncio.sleep(max(retry_after, delay) * random.uniform(1, 1.25))
            delay = min(2 * delay, _MAX_DELAY)

    async def capacity(self) -> int | None:
        """The server's --max-concurrent-requests, if it tells."""
        with contextlib.suppress(
            aiohttp.ClientError, TimeoutError, KeyError, TypeError, ValueError
        ):
            reply, _ = await self._attempt("/info", None)
            return int(reply.body["max_concurrent_requests"])
        return None

    def _on_outage(self, since: float, problem: str) -> None:
        self._check()
        now = time.monotonic()
        if now - max(since, self._last_answer or 0) >= self._retry_timeout:
            raise CommandError(
                f"{self._url} has been down for {self._retry_timeout:g} s (--retry-timeout): "
                f"{problem}"
            )
        if now - self._last_warning > 60:
            self._last_warning = now
            log.warning("trying again after %s", problem)

    async def _attempt(self, path: str, data: bytes | None) -> tuple[Reply, float]:
        """Also returns the seconds of Retry-After."""
        async with self._session.request(
            "GET" if data is None else "POST", self._url + path, data=data, allow_redirects=False
        ) as response:
            status, text = response.status, await response.read()
        try:
            body = from_json(text, allow_inf_nan=False)
        except ValueError:  # a proxy's page, or a reply that was cut short
            body = {"error": {"message": text[:1000].decode(errors="replace")}}
            status = 502 if status < 300 else status
        wait = response.headers.get("retry-after", "")
        retry_after = min(float(wait), _MAX_RETRY_AFTER) if wait.isdecimal() else 0
        return Reply(status, response.headers.get("x-request-id", ""), body), retry_after


def _sequences(body: dict[str, Any]) -> int:
    """What a request counts as in --max-concurrent-requests."""
    choices = [count for name in ("n", "best_of") if isinstance(count := body.get(name), int)]
    prompt = body.get("prompt")
    is_list = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return max([1, *choices]) * (len(body["prompt"]) if is_list else 1)


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Without TCP's probes, a request to a host that has vanished would wait for ever."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    return sock
