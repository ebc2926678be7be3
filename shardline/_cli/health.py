import asyncio
import http.client
import ssl
from typing import Annotated

import grpc
import typer

from shardline._cli import flags, values
from shardline._cli.grouping import grouped
from shardline._cli.groups import LinkFlags
from shardline._errors import CommandError
from shardline_proto.link import Address, Credentials

_TIMEOUT_SECONDS = 5


@grouped()
def health(
    link: LinkFlags,
    router: Annotated[
        str, typer.Option(help="The router's HTTP address; put https:// before it for TLS.")
    ] = f"127.0.0.1:{flags.PORT}",
    live: Annotated[
        bool, typer.Option("--live", help="Ask whether the router runs, not whether it is ready.")
    ] = False,
    shard: Annotated[
        str | None, typer.Option(help="Ask this shard instead: HOST:PORT or unix:PATH.")
    ] = None,
    in_use: Annotated[
        bool, typer.Option("--in-use", help="With --shard: also require that a router holds it.")
    ] = False,
) -> None:
    """Exit with status 0 if a router or a shard is ready; for health checks."""
    if shard:
        asyncio.run(_ask_shard(values.address("--shard", shard), values.credentials(link), in_use))
    elif in_use:
        raise CommandError("--in-use is about a shard; name one with --shard")
    else:
        scheme, _, rest = router.rpartition("://")
        path = "/health/live" if live else "/health"
        _ask_router(values.address("--router", rest), path, scheme == "https")
    print("ok")


def http_get(address: Address, path: str, tls: bool) -> tuple[int, str]:
    """Returns the status and the start of the body, or raises CommandError."""
    connection = http.client.HTTPConnection(address.host, address.port, timeout=_TIMEOUT_SECONDS)
    if tls:  # not verified: the certificate names the public host, and no secret is sent
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(
            address.host, address.port, timeout=_TIMEOUT_SECONDS, context=context
        )
    try:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read(2000).decode(errors="replace")
    except (OSError, http.client.HTTPException) as error:
        raise CommandError(f"the router at {address} does not answer: {error}") from None
    finally:
        connection.close()


def _ask_router(address: Address, path: str, tls: bool) -> None:
    status, text = http_get(address, path, tls)
    if status != 200:
        raise CommandError(f"the router at {address} is not ready: {text}")


async def _ask_shard(address: Address, credentials: Credentials, in_use: bool) -> None:
    from shardline_router.replicas.shard import Shard

    shard = Shard(address, address.host, credentials)
    try:
        info = await shard.refresh(_TIMEOUT_SECONDS)
    except grpc.aio.AioRpcError as error:
        raise CommandError(f"the shard at {address} does not answer: {error.details()}") from None
    finally:
        await shard.close()
    if in_use and not info.router:
        raise CommandError(f"the shard at {address} is loaded, but no router has taken it")
