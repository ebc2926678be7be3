"""The public gRPC API."""

import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Any, TypeAlias

import grpc
from pydantic_core import from_json

from shardline_proto import generation_pb2 as pb
from shardline_proto.generation_pb2_grpc import GenerationServicer
from shardline_router import limits, validation
from shardline_router.adapters.adapter import Adapter
from shardline_router.engine import Engine
from shardline_router.errors import Kind, RequestError, invalid
from shardline_router.generation import Generation
from shardline_router.request import AdapterUse, Chat, Event, Finish, Gap, Input, Request, Token
from shardline_router.text.detokenizer import Detokenizer

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_CODES = {
    Kind.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    Kind.TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Kind.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Kind.CONFLICT: grpc.StatusCode.ALREADY_EXISTS,
    Kind.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Kind.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Kind.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Kind.FAILED: grpc.StatusCode.INTERNAL,
}
_REASONS = {
    Finish.LENGTH: pb.FINISH_REASON_LENGTH,
    Finish.EOS: pb.FINISH_REASON_EOS,
    Finish.STOP: pb.FINISH_REASON_STOP,
}
_SETTINGS = {field.name for field in dataclasses.fields(Request)}


@contextlib.asynccontextmanager
async def statuses(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await context.abort(_CODES[error.kind], str(error))


class GenerationService(GenerationServicer):
    def __init__(self, engine: Engine) -> None:
        self._engine, self._tokenizer = engine, engine.tokenizer

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with statuses(context), self._engine.generate([self._request(request)]) as job:
            events = [event async for batch in job.batches() for event in batch]
        size = sum(event.size for event in events)
        return await self._engine.offload(size, lambda: self._whole(events, job.generations[0]))

    def _whole(self, events: list[Event], generation: Generation) -> pb.GenerateResponse:
        assert events[-1].finish
        return pb.GenerateResponse(
            text="".join(event.text for event in events),
            tokens=[self._token(event.token) for event in events if event.token],
            prompt_tokens=map(self._token, events[0].prompt),
            finish_reason=_REASONS[events[-1].finish],
            usage=_usage(generation),
            seed=generation.seed,
        )

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        # Writes instead of yielding: a cancelled call then leaves this block at once.
        async with statuses(context), self._engine.generate([self._request(request)]) as job:
            async for batch in job.batches():
                for event in batch:
                    render = functools.partial(self._message, event, job.generations[0])
                    await context.write(await self._engine.offload(event.size, render))

    def _message(self, event: Event, generation: Generation) -> pb.GenerateStreamResponse:
        reply = pb.GenerateStreamResponse(
            text=event.text,
            token=self._token(event.token) if event.token else None,
            prompt_tokens=map(self._token, event.prompt),
        )
        if event.finish:
            reply.finish_reason = _REASONS[event.finish]
            reply.usage.CopyFrom(_usage(generation))
            reply.seed = generation.seed
        return reply

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with statuses(context):
            self._engine.check_model(request.model)
            special = request.add_special_tokens if request.HasField("add_special_tokens") else None
            ids, text = await self._engine.tokenize(_input(request), special)
            validation.check_ids("token_ids", ids, self._tokenizer.vocab_size)
        return await self._engine.offload(len(ids), lambda: self._tokenized(ids, text))

    def _tokenized(self, ids: list[int], text: str | None) -> pb.TokenizeResponse:
        if text is None:
            text = "".join(map(Detokenizer(self._tokenizer, (), skip_special=False).push, ids))
        return pb.TokenizeResponse(tokens=(self._token(Token(id)) for id in ids), text=text)

    async def Info(self, request: pb.InfoRequest, context: Context) -> pb.InfoResponse:
        engine, pool = self._engine, self._engine.pool
        async with statuses(context):
            served = engine.served
        schedulers = [replica.scheduler for replica in pool.replicas]
        running = sum(len(scheduler.running) for scheduler in schedulers)
        collectives = {replica.collective for replica in pool.replicas if len(replica.shards) > 1}
        return pb.InfoResponse(
            version=version("shardline"),
            model_id=engine.model_id,
            architecture=served.info.architecture,
            dtype=served.info.dtype,
            quantization=served.info.quantization,
            kernels=served.info.kernels,
            kv_cache_dtype=served.info.kv_cache_dtype,
            vocab_size=served.vocab_size,
            eos_token_ids=sorted(self._tokenizer.eos_ids),
            has_chat_template=self._tokenizer.template is not None,
            num_shard=len(served.info.proportions),
            collective=min(collectives, default=""),
            fallbacks=sorted({name for replica in pool.replicas for name in replica.fallbacks}),
            adapters=map(describe, pool.adapters.named.values()),
            limits=pb.Limits(
                max_input_tokens=served.limits.max_input_tokens,
                max_total_tokens=served.limits.max_total_tokens,
                max_concurrent_requests=served.limits.max_concurrent_requests,
                max_batch_prefill_tokens=served.limits.max_batch_prefill_tokens,
                kv_cache_tokens=served.limits.kv_cache_tokens,
                max_top_logprobs=limits.MAX_TOP_LOGPROBS,
                max_stop_sequences=limits.MAX_STOPS,
            ),
            load=pb.Load(
                running_requests=running,
                waiting_requests=engine.open_requests - running,
                kv_tokens_in_use=served.limits.tokens_in(sum(s.pool.in_use for s in schedulers)),
                ready_replicas=len(schedulers),
                **pool.totals(),
            ),
        )

    def _request(self, message: pb.GenerateRequest) -> Request:
        adapters = self._engine.check_model(message.model) + [
            AdapterUse(
                use.name,
                use.weight if use.HasField("weight") else 1.0,
                use.first_layer,
                use.last_layer if use.HasField("last_layer") else None,
            )
            for use in message.adapters
        ]
        # Only the fields that are set, so that Request's defaults hold for the rest.
        settings = {
            field.name: value for field, value in message.ListFields() if field.name in _SETTINGS
        }
        settings |= {
            "stop": list(message.stop),
            "logit_bias": dict(message.logit_bias),
            "adapters": adapters,
        }
        return Request(_input(message), **settings)

    def _token(self, token: Token) -> pb.Token:
        return pb.Token(
            id=token.id,
            text=self._tokenizer.display(token.id),
            utf8=self._tokenizer.piece(token.id),
            special=token.id in self._tokenizer.special_ids,
            logprob=token.logprob,
            top=[self._token(Token(*entry)) for entry in token.top],
            scalings=token.scalings,
        )


def describe(adapter: Adapter) -> pb.Adapter:
    info = adapter.info
    return pb.Adapter(name=adapter.name, kind=info.kind, experts=info.experts, modules=info.modules)


def _usage(generation: Generation) -> pb.Usage:
    return pb.Usage(
        prompt_tokens=generation.prompt_length,
        completion_tokens=generation.completion_tokens,
        cached_tokens=generation.cached_tokens or 0,
    )


def _input(message: pb.GenerateRequest | pb.TokenizeRequest) -> Input:
    if message.HasField("prompt"):
        return Gap(message.prompt, message.suffix) if message.HasField("suffix") else message.prompt
    if message.HasField("suffix"):
        raise invalid("suffix", "needs `prompt` as the input")
    if message.HasField("token_ids"):
        return list(message.token_ids.ids)
    if not message.HasField("chat"):
        raise invalid("input", "is missing; set `prompt`, `token_ids` or `chat`")
    chat = message.chat
    try:
        variables = from_json(chat.template_variables_json or "{}")
    except ValueError:
        variables = None
    if not isinstance(variables, dict):
        raise invalid("template_variables_json", "must be a JSON object")
    return Chat(
        [{"role": entry.role, "content": entry.content} for entry in chat.messages],
        chat.add_generation_prompt if chat.HasField("add_generation_prompt") else None,
        chat.continue_final_message,
        variables,
    )
