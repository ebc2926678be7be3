"""The router's connection to one shard."""

import asyncio
import socket
from collections.abc import Iterator

import grpc

from shardline_proto import offload_pb2
from shardline_proto import shard_pb2 as pb
from shardline_proto.link import (
    CHANNEL_OPTIONS,
    KEEPALIVE_OPTIONS,
    SECRET_HEADER,
    Address,
    Credentials,
)
from shardline_proto.shard_pb2_grpc import ShardStub

_OPTIONS = [
    *CHANNEL_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # A new channel then makes a new connection, and never inherits a dead one or its back-off.
    ("grpc.use_local_subchannel_pool", 1),
]


class Shard:
    """`info` is the answer to the last `refresh`. Calls raise gRPC's errors, and never retry."""

    def __init__(
        self, address: Address, name: str, credentials: Credentials, keepalive: bool = False
    ) -> None:
        """`name` is what `address` was resolved from, and what a certificate must be for."""
        self.address, self.name, self._credentials = address, name, credentials
        options = _OPTIONS + KEEPALIVE_OPTIONS * keepalive
        self.info = pb.ShardInfo()
        self._metadata = ((SECRET_HEADER, credentials.secret),) if credentials.secret else ()
        if (tls := credentials.tls) and address.port is not None:
            self._channel = grpc.aio.secure_channel(
                str(address),
                grpc.ssl_channel_credentials(tls.authority, tls.key, tls.certificate),
                [*options, ("grpc.ssl_target_name_override", name)],
            )
        else:
            self._channel = grpc.aio.insecure_channel(str(address), options)
        self._stub = ShardStub(self._channel)

    def reconnected(self, keepalive: bool = False) -> "Shard":
        """A connection of its own to the same shard."""
        shard = Shard(self.address, self.name, self._credentials, keepalive)
        shard.info.CopyFrom(self.info)
        return shard

    async def refresh(self, seconds: float | None, measure_memory: bool = False) -> pb.ShardInfo:
        request = pb.ShardInfoRequest(measure_memory=measure_memory)
        self.info = await self._stub.Info(request, timeout=seconds, metadata=self._metadata)
        return self.info

    async def refuse(self, refusal: pb.Refusal, seconds: float) -> None:
        await self._stub.Refuse(refusal, timeout=seconds, metadata=self._metadata)

    def attend(self) -> "grpc.aio.StreamStreamCall[pb.RouterState, pb.Roster]":
        return self._stub.Attend(metadata=self._metadata)

    def run(self) -> "grpc.aio.StreamStreamCall[pb.Command, pb.StepResult]":
        return self._stub.Run(metadata=self._metadata)

    async def load_adapter(
        self, chunks: Iterator[pb.AdapterChunk], seconds: float
    ) -> pb.AdapterInfo:
        return await self._stub.LoadAdapter(chunks, timeout=seconds, metadata=self._metadata)

    async def find_blocks(self, blocks: offload_pb2.BlockList) -> offload_pb2.FoundBlocks:
        return await self._stub.FindBlocks(blocks, metadata=self._metadata)

    async def await_restore(self, id: int) -> offload_pb2.RestoreResult:
        return await self._stub.AwaitRestore(offload_pb2.RestoreId(id=id), metadata=self._metadata)

    async def close(self) -> None:
        await self._channel.close(None)


async def resolve(address: Address) -> list[Address]:
    """Every address behind a host name. The list is empty while the name does not resolve."""
    if address.port is None:
        return [address]
    try:
        found = await asyncio.get_running_loop().getaddrinfo(
            address.host, address.port, type=socket.SOCK_STREAM
        )
    except (OSError, UnicodeError):
        return []
    return [
        Address(host, address.port) for host in dict.fromkeys(str(entry[4][0]) for entry in found)
    ]
