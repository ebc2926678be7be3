import asyncio
import http.client
from typing import Annotated

import grpc
import typer

from shardline._cli import flags, values
from shardline._errors import CommandError
from shardline_proto.link import Address, Credentials

_SECONDS = 5


def health(
    router: Annotated[
        str, typer.Option(help="The router's HTTP address.")
    ] = f"127.0.0.1:{flags.PORT}",
    live: Annotated[
        bool, typer.Option("--live", help="Ask whether the router runs, not whether it is ready.")
    ] = False,
    shard: Annotated[
        str | None, typer.Option(help="Ask this shard instead: HOST:PORT or unix:PATH.")
    ] = None,
    shard_secret_file: flags.SecretFile = None,
    shard_tls_cert: flags.TlsCert = None,
    shard_tls_key: flags.TlsKey = None,
    shard_tls_ca: flags.TlsCa = None,
) -> None:
    """Exit with status 0 if a router or a shard is ready; for health checks."""
    if shard:
        credentials = values.credentials(
            shard_secret_file, shard_tls_cert, shard_tls_key, shard_tls_ca
        )
        asyncio.run(_ask_shard(values.address("--shard", shard), credentials))
    else:
        _ask_router(values.address("--router", router), "/health/live" if live else "/health")
    print("ok")


def _ask_router(address: Address, path: str) -> None:
    try:
        connection = http.client.HTTPConnection(address.host, address.port, timeout=_SECONDS)
        connection.request("GET", path)
        reply = connection.getresponse()
    except (OSError, http.client.HTTPException) as error:
        raise CommandError(f"the router at {address} does not answer: {error}") from None
    if reply.status != 200:
        raise CommandError(
            f"the router at {address} is not ready: {reply.read(2000).decode(errors='replace')}"
        )


async def _ask_shard(address: Address, credentials: Credentials) -> None:
    from shardline_router.replicas.shard import Shard

    shard = Shard(address, address.host, credentials)
    try:
        await shard.refresh(_SECONDS)
    except grpc.aio.AioRpcError as error:
        raise CommandError(f"the shard at {address} does not answer: {error.details()}") from None
    finally:
        await shard.close()
