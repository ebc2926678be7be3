"""The shard's gRPC service."""

import hmac
import logging
import secrets
import threading
from collections.abc import Iterator
from queue import SimpleQueue

import grpc

from shardline_proto import offload_pb2
from shardline_proto import shard_pb2 as pb
from shardline_proto.link import CLAIMED_HEADER, PROTOCOL_VERSION, SECRET_HEADER
from shardline_proto.shard_pb2_grpc import ShardServicer
from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.rendezvous import Rendezvous
from shardline_shard.models.loaded import Model
from shardline_shard.models.pooling.loaded import PoolingModel, ops_of
from shardline_shard.offload.tiers import Tiers
from shardline_shard.runner.memory import CacheMemory
from shardline_shard.serving.info import describe
from shardline_shard.serving.roster import Roster
from shardline_shard.serving.session import Session

log = logging.getLogger(__name__)


class ShardService(ShardServicer):
    """Implements shard.proto. It has at most one session, and so one router, at a time."""

    def __init__(
        self,
        model: Model | PoolingModel,
        draft: Model | None,
        rendezvous: Rendezvous,
        *,
        replica: str,
        tokenizer_digest: str,
        cache_memory: CacheMemory,
        slots: int,
        step_tokens: int,
        secret: bytes,
        tiers: Tiers | None,
    ) -> None:
        self._model, self._rendezvous, self._secret = model, rendezvous, secret
        self._draft, self._cache_memory, self._tiers = draft, cache_memory, tiers
        self.refusals: SimpleQueue[pb.Refusal] = SimpleQueue()
        self._session: Session | None = None
        self._lock = threading.Lock()
        self._roster = Roster()
        self._info = pb.ShardInfo(
            protocol_version=PROTOCOL_VERSION,
            slots=slots,
            max_step_tokens=step_tokens,
            instance=secrets.token_hex(8),
            tokenizer_digest=tokenizer_digest,
            replica=replica,
            collective_host=rendezvous.host,
            collective_port=rendezvous.port,
            host_tier_bytes=tiers.host_bytes if tiers else 0,
            disk_tier_bytes=tiers.disk_bytes if tiers else 0,
        )
        self._info.MergeFrom(describe(model, draft))

    @property
    def has_session(self) -> bool:
        return self._session is not None

    def Info(self, request: pb.ShardInfoRequest, context: grpc.ServicerContext) -> pb.ShardInfo:
        self._authenticate(context)
        session = self._session
        progress = sum(ops_of(model).progress for model in (self._model, self._draft) if model)
        if request.measure_memory:
            self._cache_memory.update()
        info = pb.ShardInfo(
            router=session.router if session else "",
            progress=progress,
            cache_bytes=self._cache_memory.bytes,
            shared_memory=self._rendezvous.shared_memory(),
        )
        info.MergeFrom(self._info)
        return info

    def Attend(
        self, states: Iterator[pb.RouterState], context: grpc.ServicerContext
    ) -> Iterator[pb.Roster]:
        self._authenticate(context)
        return self._roster.attend(states, context)

    def Refuse(self, refusal: pb.Refusal, context: grpc.ServicerContext) -> pb.RefusalReceipt:
        self._authenticate(context)
        if (session := self._session) is None or session.router == refusal.router:
            self.refusals.put(refusal)
        return pb.RefusalReceipt()

    def Run(
        self, commands: Iterator[pb.Command], context: grpc.ServicerContext
    ) -> Iterator[pb.StepResult]:
        self._authenticate(context)
        config = next(commands, pb.Command()).allocate
        if not (config.blocks if isinstance(self._model, Model) else config.max_step_tokens):
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the first command must allocate")
        with self._lock:
            if old := self._session:
                if old.router != config.router:
                    context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it serves another router")
                old.close()
            try:
                group = self._rendezvous.group(
                    config, ops_of(self._model).device, self._model.deterministic
                )
            except LoadError as error:
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
            self._session = session = Session(
                self._model, self._draft, config, group, commands, self._tiers
            )
            self._roster.set_holder(config.router)

        def release() -> None:
            session.close()
            with self._lock:
                if self._session is session:
                    self._session = None
                    self._roster.set_holder("")

        # Not in a `finally`: gRPC drops a cancelled call's generator only when it is collected.
        if not context.add_callback(threading.Thread(target=release, daemon=True).start):
            release()
        context.send_initial_metadata(((CLAIMED_HEADER, "1"),))
        while not isinstance(reply := session.replies.get(), str):
            yield reply()
        context.abort(grpc.StatusCode.INTERNAL, reply)

    def LoadAdapter(
        self, chunks: Iterator[pb.AdapterChunk], context: grpc.ServicerContext
    ) -> pb.AdapterInfo:
        session = self._running_session(context)
        if session.adapters is None:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a model that pools takes no adapters")
        try:
            return session.adapters.receive(chunks)
        except LoadError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1000])

    def FindBlocks(
        self, request: offload_pb2.BlockList, context: grpc.ServicerContext
    ) -> offload_pb2.FoundBlocks:
        return self._running_session(context).find_blocks(request)

    def AwaitRestore(
        self, request: offload_pb2.RestoreId, context: grpc.ServicerContext
    ) -> offload_pb2.RestoreResult:
        return self._running_session(context).await_restore(request)

    def _running_session(self, context: grpc.ServicerContext) -> Session:
        self._authenticate(context)
        if (session := self._session) is None:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it serves no router")
        return session

    def _authenticate(self, context: grpc.ServicerContext) -> None:
        given = dict(context.invocation_metadata()).get(SECRET_HEADER, b"")
        if self._secret and not (
            isinstance(given, bytes) and hmac.compare_digest(given, self._secret)
        ):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "its secret is not the router's")
