"""The shard's gRPC service."""

import hmac
import logging
import secrets
import threading
from collections.abc import Iterator
from queue import SimpleQueue

import grpc

from shardline_proto import shard_pb2 as pb
from shardline_proto.link import PROTOCOL_VERSION, SECRET_HEADER
from shardline_proto.shard_pb2_grpc import ShardServicer
from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.rendezvous import Rendezvous
from shardline_shard.models.loaded import Model
from shardline_shard.ops.interface import BLOCK_SIZE
from shardline_shard.runner.device import KvMemory
from shardline_shard.serving.session import Session

_DRAFT_CONTEXT = 8192

log = logging.getLogger(__name__)


class ShardService(ShardServicer):
    def __init__(
        self,
        model: Model,
        draft: Model | None,
        rendezvous: Rendezvous,
        *,
        replica: str,
        tokenizer_digest: str,
        kv_memory: KvMemory,
        slots: int,
        step_tokens: int,
        secret: bytes,
    ) -> None:
        self._model, self._rendezvous, self._secret = model, rendezvous, secret
        self._draft, self._kv_memory = draft, kv_memory
        self.refusals: SimpleQueue[pb.Refusal] = SimpleQueue()
        self._session: Session | None = None
        self._lock = threading.Lock()
        spec = model.decoder.spec
        self._info = pb.ShardInfo(
            protocol_version=PROTOCOL_VERSION,
            architecture=spec.architecture,
            dtype=str(model.dtype).removeprefix("torch."),
            quantization=model.quantization,
            kernels=model.decoder.ops.name,
            vocab_size=spec.vocab_size,
            context_length=spec.context_length,
            block_size=BLOCK_SIZE,
            block_bytes=model.block_bytes,
            draft_context=min(draft.decoder.spec.context_length, _DRAFT_CONTEXT) if draft else 0,
            layers=len(spec.layers),
            windows=model.layout.windows,
            cache_groups=[
                pb.CacheGroup(
                    kind=pb.CacheGroup.SLIDING if window else pb.CacheGroup.FULL,
                    window=window,
                    block_bytes=model.block_bytes,
                    scaling_pass=scaling_pass,
                )
                for scaling_pass in (False, True)
                for window in model.layout.windows
            ],
            kv_cache_dtype=model.kv.name,
            gpu=model.decoder.ops.device.type == "cuda",
            fallbacks=sorted(model.decoder.ops.fallbacks),
            slots=slots,
            step_tokens=step_tokens,
            instance=secrets.token_hex(8),
            fingerprint=model.fingerprint,
            tokenizer_digest=tokenizer_digest,
            replica=replica,
            rank=model.rank,
            proportions=model.proportions,
            collective_host=rendezvous.host,
            collective_port=rendezvous.port,
        )

    @property
    def has_session(self) -> bool:
        return self._session is not None

    def Info(self, request: pb.ShardInfoRequest, context: grpc.ServicerContext) -> pb.ShardInfo:
        self._authenticate(context)
        session = self._session
        progress = sum(own.decoder.ops.progress for own in (self._model, self._draft) if own)
        if request.measure_memory:
            self._kv_memory.measure()
        info = pb.ShardInfo(
            router=session.router if session else "",
            progress=progress,
            block_capacity=self._kv_memory.bytes // self._model.block_bytes,
            cache_bytes=self._kv_memory.bytes,
            shared_memory=self._rendezvous.shared_memory(),
        )
        info.MergeFrom(self._info)
        return info

    def Refuse(self, refusal: pb.Refusal, context: grpc.ServicerContext) -> pb.RefusalReceipt:
        self._authenticate(context)
        if (session := self._session) is None or session.router == refusal.router:
            self.refusals.put(refusal)
        return pb.RefusalReceipt()

    def Run(
        self, commands: Iterator[pb.Command], context: grpc.ServicerContext
    ) -> Iterator[pb.StepResult]:
        self._authenticate(context)
        plan = next(commands, pb.Command()).allocate
        if not plan.blocks:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the first command must allocate")
        with self._lock:
            if old := self._session:
                if old.router != plan.router:
                    context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it serves another router")
                old.close()
            try:
                group = self._rendezvous.group(plan, self._model.decoder.ops.device)
            except LoadError as error:
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
            self._session = session = Session(self._model, self._draft, plan, group, commands)

        def release() -> None:
            session.close()
            with self._lock:
                if self._session is session:
                    self._session = None

        # Not in a `finally`: gRPC drops a cancelled call's generator only when it is collected.
        if not context.add_callback(threading.Thread(target=release, daemon=True).start):
            release()
        while not isinstance(reply := session.replies.get(), str):
            yield reply()
        context.abort(grpc.StatusCode.INTERNAL, reply)

    def LoadAdapter(
        self, chunks: Iterator[pb.AdapterChunk], context: grpc.ServicerContext
    ) -> pb.AdapterInfo:
        self._authenticate(context)
        if (session := self._session) is None:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it serves no router")
        try:
            return session.adapters.receive(chunks)
        except LoadError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1000])

    def _authenticate(self, context: grpc.ServicerContext) -> None:
        given = dict(context.invocation_metadata()).get(SECRET_HEADER, b"")
        if self._secret and not (
            isinstance(given, bytes) and hmac.compare_digest(given, self._secret)
        ):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "its secret is not the router's")
