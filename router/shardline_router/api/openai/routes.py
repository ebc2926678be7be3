import contextlib
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from starlette.routing import Route

from shardline_router.api.http import STATUSES, Endpoint, Reply
from shardline_router.api.openai.choices import ChatChoice, CompletionChoice, scalings
from shardline_router.api.openai.schema import Body, ChatBody, CompletionBody
from shardline_router.engine import Engine
from shardline_router.errors import Kind, RequestError
from shardline_router.generation import Job
from shardline_router.request import Event

_DONE = b"[DONE]"
_TYPES = {
    Kind.UNAUTHENTICATED: "authentication_error",
    Kind.NOT_FOUND: "not_found_error",
    Kind.OVERLOADED: "rate_limit_error",
    Kind.UNAVAILABLE: "service_unavailable_error",
    Kind.FAILED: "server_error",
}


def error_body(error: RequestError, status: int | None = None) -> dict[str, Any]:
    kind = _TYPES.get(error.kind, "invalid_request_error")
    code = status or STATUSES[error.kind]
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": code}}


async def send_error(error: RequestError, reply: Reply) -> None:
    if reply.streaming:
        await reply.events([error_body(error), _DONE], last=True)
    else:
        await reply.json(error_body(error), STATUSES[error.kind])


@contextlib.contextmanager
def fields_called(**names: str) -> Iterator[None]:
    """Errors name a field as this API spells it."""
    try:
        yield
    except RequestError as error:
        raise RequestError(
            error.kind, error.reason, names.get(error.field or "", error.field)
        ) from None


class OpenAi:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._started = engine, int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("/v1/models", Endpoint(self._models, send_error), methods=["GET"]),
            Route("/v1/completions", Endpoint(self._complete, send_error), methods=["POST"]),
            Route("/v1/chat/completions", Endpoint(self._chat, send_error), methods=["POST"]),
        ]

    async def _models(self, _: bytes, reply: Reply) -> None:
        model = {
            "id": self._engine.model_id,
            "object": "model",
            "created": self._started,
            "owned_by": "shardline",
            "max_model_len": self._engine.served.limits.max_total_tokens,
        }
        adapters = [
            model | {"id": name, "parent": model["id"], "kind": adapter.info.kind}
            for name, adapter in self._engine.pool.adapters.named.items()
        ]
        await reply.json({"object": "list", "data": [model, *adapters]})

    async def _complete(self, raw: bytes, reply: Reply) -> None:
        engine, body = self._engine, CompletionBody.parse(raw)
        named = engine.check_model(body.model)
        engine.check_room(body.n * len(body.inputs()))  # before that many are built
        with fields_called(token_ids="prompt", top_logprobs="logprobs"):
            async with engine.generate(
                body.requests(named, engine.tokenizer.infill is not None)
            ) as job:
                choices = [CompletionChoice(body, g, engine.tokenizer) for g in job.generations]
                await self._respond(
                    body, self._head(body, "cmpl", "text_completion"), job, choices, reply
                )

    async def _chat(self, raw: bytes, reply: Reply) -> None:
        engine, body = self._engine, ChatBody.parse(raw)
        named = engine.check_model(body.model)
        engine.check_room(body.n)
        newer = body.max_completion_tokens is not None
        with fields_called(max_tokens="max_completion_tokens" if newer else "max_tokens"):
            async with engine.generate(body.requests(named)) as job:
                head = self._head(
                    body, "chatcmpl", "chat.completion" + (".chunk" if body.stream else "")
                )
                if body.stream:
                    opening = {
                        "delta": {"role": "assistant", "content": ""},
                        "logprobs": None,
                        "finish_reason": None,
                    }
                    await reply.events(
                        [head | {"choices": [{"index": i} | opening]} for i in range(body.n)]
                    )
                await self._respond(
                    body, head, job, [ChatChoice(body, engine.tokenizer)] * body.n, reply
                )

    def _head(self, body: Body, prefix: str, kind: str) -> dict[str, Any]:
        return {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": body.model or self._engine.model_id,
        }

    async def _respond(
        self,
        body: Body,
        head: dict[str, Any],
        job: Job,
        choices: Sequence[CompletionChoice | ChatChoice],
        reply: Reply,
    ) -> None:
        async def render(groups: list[list[Event]]) -> list[dict[str, Any]]:
            size = sum(event.size for events in groups for event in events)
            return await self._engine.offload(
                size,
                lambda: [choices[own[0].choice].render(own) | scalings(job, own) for own in groups],
            )

        if body.stream:
            async for batch in job.batches():
                rendered = await render([[event] for event in batch])
                await reply.events([head | {"choices": [choice]} for choice in rendered])
            usage = [head | {"choices": [], "usage": _usage(body, job)}]
            await reply.events(
                [*usage, _DONE] if body.stream_options.include_usage else [_DONE], last=True
            )
            return
        events: list[list[Event]] = [[] for _ in choices]
        async for batch in job.batches():
            for event in batch:
                events[event.choice].append(event)
        await reply.json(head | {"choices": await render(events), "usage": _usage(body, job)})


def _usage(body: Body, job: Job) -> dict[str, Any]:
    firsts = job.generations[:: body.n]  # a prompt counts once, however many choices it has
    prompt = sum(generation.prompt_length for generation in firsts)
    completion = sum(generation.completion_tokens for generation in job.generations)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(g.cached_tokens or 0 for g in firsts)},
    }
