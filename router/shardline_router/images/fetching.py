"""Downloads an image, from a host that the operator has listed."""

import asyncio
from collections.abc import Sequence

import aiohttp
from yarl import URL

from shardline_router.core import limits
from shardline_router.core.errors import RequestError, excerpt, invalid
from shardline_router.core.request import Image
from shardline_router.images.sources import SEND_INLINE, check_size
from shardline_router.runtime.budget import Allowance

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_URL_CHARACTERS = 8192


async def fetch(image: Image, allowed_domains: Sequence[str], allowance: Allowance) -> bytes:
    """A redirect is followed only within the host, and is checked like the first URL."""
    field, url = image.field, _checked_url(str(image.source), image.field, allowed_domains)
    try:
        # The session is new each time, so no cookie passes from one caller to another.
        async with (
            asyncio.timeout(limits.IMAGE_FETCH_SECONDS),
            aiohttp.ClientSession(
                headers={"Accept": "image/*", "Accept-Encoding": "identity"}, auto_decompress=False
            ) as session,
        ):
            for _ in range(1 + limits.MAX_IMAGE_REDIRECTS):
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS:
                        return await _read(response, field, allowance)
                    target = url.join(URL(response.headers.get("Location", "")))
                if target.raw_host != url.raw_host or not _is_allowed(target, allowed_domains):
                    raise _not_fetched(field, "it redirects to another host")
                url = target
    except TimeoutError:
        raise _not_fetched(field, f"it took more than {limits.IMAGE_FETCH_SECONDS} s") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise _not_fetched(field, f"the connection failed ({type(error).__name__})") from None
    raise _not_fetched(field, f"it redirects more than {limits.MAX_IMAGE_REDIRECTS} times")


def _checked_url(text: str, field: str, allowed_domains: Sequence[str]) -> URL:
    """The check and the request use this one parsed URL, so they cannot disagree on its host."""
    try:
        url = URL(text.strip()) if len(text) <= _MAX_URL_CHARACTERS else URL()
        is_web = url.scheme in ("http", "https") and url.raw_host and url.port
    except ValueError:
        is_web = False
    if not is_web:
        raise invalid(field, f"is not a `data:`, `http:` or `https:` URL; {SEND_INLINE}")
    if not _is_allowed(url, allowed_domains):
        raise invalid(
            field,
            f"is on {excerpt(f'{url.raw_host}:{url.port}')}, which this server does not fetch from "
            f"(--allowed-media-domains); {SEND_INLINE}",
        )
    return url


def _is_allowed(url: URL, allowed_domains: Sequence[str]) -> bool:
    """An entry without a port allows only the scheme's usual one."""
    if url.scheme not in ("http", "https") or not url.raw_host:
        return False
    host = f"[{url.raw_host}]" if ":" in url.raw_host else url.raw_host.removesuffix(".")
    names = [f"{host}:{url.port}", *[host] * url.is_default_port()]
    return any(
        name.endswith(entry[1:]) if entry.startswith("*.") else name == entry
        for entry in map(str.lower, allowed_domains)
        for name in names
    )


async def _read(response: aiohttp.ClientResponse, field: str, allowance: Allowance) -> bytes:
    if response.status != 200:
        raise _not_fetched(field, f"its host answered with the status {response.status}")
    check_size(response.content_length or 0, field)
    data = bytearray()
    async for chunk in response.content.iter_any():
        check_size(len(data) + len(chunk), field)
        allowance.reserve(2 * len(chunk))  # A copy without the metadata follows.
        data += chunk
    return bytes(data)


def _not_fetched(field: str, reason: str) -> RequestError:
    return invalid(field, f"could not be fetched, as {reason}; check the URL, or {SEND_INLINE}")
