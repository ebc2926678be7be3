import functools
import time
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from typing import Any

from shardline_router import validation
from shardline_router.api.http import STATUSES, Dialect, Operation, Reply
from shardline_router.api.openai import shapes
from shardline_router.api.openai.choices import ChatChoice, CompletionChoice, scalings
from shardline_router.api.openai.chunks import Chunks
from shardline_router.api.openai.schema import Body, ChatBody, CompletionBody
from shardline_router.engine import BYTES_A_UNIT, INLINE_SIZE, Engine
from shardline_router.errors import Kind, RequestError, fields_called
from shardline_router.generation import Job
from shardline_router.request import AdapterUse, Event, best_first

_FINGERPRINT = f"shardline-{version('shardline')}"
_DONE = b"[DONE]"
_TGI_NAMES = ("tgi", "dummy")  # what TGI's clients call any model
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


async def _send_error(error: RequestError, reply: Reply) -> None:
    if reply.streaming:
        await reply.events([error_body(error), _DONE], last=True)
    else:
        await reply.json(error_body(error), STATUSES[error.kind])


OPENAI = Dialect("OpenAI", _send_error, shapes.OpenAiError)


class OpenAi:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._started = engine, int(time.time())

    def operations(self) -> list[Operation]:
        return [
            Operation(
                "POST", "/v1/chat/completions", "Answers a chat.", self.chat, OPENAI,
                ChatBody, shapes.ChatCompletion, shapes.ChatCompletion, generates=True,
            ),
            Operation(
                "POST", "/v1/completions", "Continues prompts.", self.complete, OPENAI,
                CompletionBody, shapes.Completion, shapes.Completion, generates=True,
            ),
            Operation(
                "GET", "/v1/models", "Lists the model and its adapters.", self._models, OPENAI,
                reply=shapes.Models,
            ),
        ]  # fmt: skip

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

    async def complete(self, raw: bytes, reply: Reply) -> None:
        engine, body = self._engine, await CompletionBody.read(raw, self._engine)
        names = {"token_ids": "prompt", "inputs": "prompt", "top_logprobs": "logprobs"}
        with fields_called(**names, constraint=body.constraint()[0]):
            named = self._check(body, len(body.inputs()))
            requests = body.requests(named, engine.tokenizer.infill is not None)
            async with engine.generate(requests, reply.call) as job:
                choices = [CompletionChoice(body, g, engine.tokenizer) for g in job.generations]
                head = self._head(body, f"cmpl-{reply.call.id}", "text_completion")
                await self._respond(body, head, job, choices, reply)

    async def chat(self, raw: bytes, reply: Reply) -> None:
        engine, body = self._engine, await ChatBody.read(raw, self._engine)
        limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        with fields_called(max_tokens=limit, constraint=body.constraint()[0]):
            named = self._check(body, 1)
            requests = await engine.offload(len(raw) // BYTES_A_UNIT, lambda: body.requests(named))
            async with engine.generate(requests, reply.call) as job:
                kind = "chat.completion" + ".chunk" * body.stream
                head = self._head(body, f"chatcmpl-{reply.call.id}", kind)
                if body.stream:
                    opening = {
                        "delta": {"role": "assistant", "content": ""},
                        "logprobs": None,
                        "finish_reason": None,
                    }
                    await reply.events(
                        [head | {"choices": [{"index": i} | opening]} for i in range(body.n)]
                    )
                choices = [ChatChoice(body, engine.tokenizer)] * body.candidates
                await self._respond(body, head, job, choices, reply)

    def _check(self, body: Body, prompts: int) -> list[AdapterUse]:
        """Before that many requests are built. Gives the adapter that `model` names."""
        engine = self._engine
        alias = body.model in _TGI_NAMES and body.model not in engine.pool.adapters.named
        named = engine.check_model(None if alias else body.model)
        validation.check_choices(prompts, body.n, body.candidates, body.stream, engine.caps)
        engine.check_room(prompts * body.candidates)
        return named

    def _head(self, body: Body, id: str, kind: str) -> dict[str, Any]:
        named = body.model in self._engine.pool.adapters.named
        model = body.model if named else self._engine.model_id
        return {
            "id": id,
            "object": kind,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": _FINGERPRINT,
        }

    async def _respond(
        self,
        body: Body,
        head: dict[str, Any],
        job: Job,
        choices: Sequence[CompletionChoice | ChatChoice],
        reply: Reply,
    ) -> None:
        def render(events: list[Event]) -> dict[str, Any]:
            return choices[events[0].choice].render(events) | scalings(job, events)

        offload = self._engine.offload
        if body.stream:
            detailed = choices[0].logprobs or job.generations[0].request.scalings
            chunks = Chunks(lambda event: head | {"choices": [render([event])]}, detailed)
            async for batch in job.batches():
                encoded: Iterable[bytes] = map(chunks.encode, batch)
                if detailed or len(batch) > INLINE_SIZE:
                    size = sum(event.size for event in batch)
                    encoded = await offload(size, functools.partial(list, encoded))
                await reply.events(encoded)
            usage = [head | {"choices": [], "usage": _usage(body, job)}]
            await reply.events(
                [*usage, _DONE] if body.stream_options.include_usage else [_DONE], last=True
            )
            return
        replies = best_first(await job.replies(), body.candidates, body.n)
        size = sum(event.size for events in replies for event in events)
        rendered = await offload(size, lambda: list(map(render, replies)))
        numbered = [choice | {"index": index} for index, choice in enumerate(rendered)]
        await reply.json(head | {"choices": numbered, "usage": _usage(body, job)})


def _usage(body: Body, job: Job) -> dict[str, Any]:
    firsts = job.generations[:: body.candidates]  # a prompt counts once, whatever its choices
    prompt = sum(generation.prompt_length for generation in firsts)
    completion = sum(generation.completion_tokens for generation in job.generations)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(g.cached_tokens or 0 for g in firsts)},
    }
