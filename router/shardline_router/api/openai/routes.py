"""The handlers of OpenAI's routes, and the form of its errors."""

import functools
import time
from collections.abc import Sequence
from importlib.metadata import version
from itertools import zip_longest
from typing import Any

from pydantic_core import to_json

from shardline_proto import shard_pb2 as pb
from shardline_router.api.http.endpoint import STATUSES, Operation
from shardline_router.api.http.response import ErrorFormat, ResponseWriter
from shardline_router.api.openai import responses
from shardline_router.api.openai.catalog import Catalog
from shardline_router.api.openai.chunks import ChunkEncoder
from shardline_router.api.openai.render import (
    ChatRenderer,
    CompletionRenderer,
    Echo,
    prompt_fields,
    scalings,
)
from shardline_router.api.openai.requests import Body, ChatBody, CompletionBody, Served
from shardline_router.api.options import ApiOptions
from shardline_router.api.translation import error_message, run_request_work
from shardline_router.core.errors import ErrorKind, RequestError, renaming_fields
from shardline_router.core.limits import check_reply_bytes
from shardline_router.core.reply import Event, select_best
from shardline_router.engine.engine import Engine
from shardline_router.engine.models import Models
from shardline_router.generation.job import Job
from shardline_router.runtime.workers import BYTES_PER_UNIT
from shardline_router.telemetry.calls import Call
from shardline_router.text.tokenizer import Tokenizer

_FINGERPRINT = f"shardline-{version('shardline')}"
_DONE = b"[DONE]"
_TGI_MODEL_NAMES = ("tgi", "dummy")  # TGI's clients send these as `model`, whatever is served.
_TYPES = {
    ErrorKind.UNAUTHENTICATED: "authentication_error",
    ErrorKind.NOT_FOUND: "not_found_error",
    ErrorKind.OVERLOADED: "rate_limit_error",
    ErrorKind.UNAVAILABLE: "service_unavailable_error",
    ErrorKind.FAILED: "server_error",
}


def error_body(error: RequestError, status: int | None = None) -> dict[str, Any]:
    kind = _TYPES.get(error.kind, "invalid_request_error")
    code = status or STATUSES[error.kind]
    message = error_message(error)
    return {"error": {"message": message, "type": kind, "param": error.field, "code": code}}


OPENAI = ErrorFormat(
    "OpenAI",
    lambda error: (error_body(error), STATUSES[error.kind]),
    responses.OpenAiError,
    (_DONE,),
)


class OpenAiRoutes:
    def __init__(self, models: Models, options: ApiOptions) -> None:
        self._models, self._catalog = models, Catalog(models, options)

    def operations(self) -> list[Operation]:
        return [
            Operation(
                "POST", "/v1/chat/completions", "Answers a chat.", self.chat, OPENAI,
                ChatBody, responses.ChatCompletion, responses.ChatCompletion, generates=True,
            ),
            Operation(
                "POST", "/v1/completions", "Continues prompts.", self.complete, OPENAI,
                CompletionBody, responses.Completion, responses.Completion, generates=True,
            ),
            Operation(
                "GET", "/v1/models", "Lists the models and their adapters.", self._catalog.all,
                OPENAI, response_schema=responses.Models,
            ),
            Operation(
                "GET", "/v1/models/{model:path}", "Describes a model or an adapter.",
                self._catalog.one, OPENAI, response_schema=responses.Model,
            ),
        ]  # fmt: skip

    async def complete(self, raw: bytes, response: ResponseWriter) -> None:
        call = response.call
        body = await CompletionBody.read(raw, call)
        with renaming_fields(**await run_request_work(call, body.field_names)):
            engine, served = self._pick(body, call)
            async with engine.generate(
                call,
                body.counts(len(body.inputs())),
                lambda: body.requests(served),
                body.stream,
                priority=body.priority or 0,
            ) as job:
                echoes = await self._echoes(job, engine.tokenizer, call) if body.echo else []
                renderers = [
                    CompletionRenderer(body, request, engine.tokenizer, echo)
                    for request, echo in zip_longest(job.requests, echoes)
                ]
                common = self._common_fields(engine, body, f"cmpl-{call.id}", "text_completion")
                echo_cost = sum(len(echo.text) for echo in echoes) // BYTES_PER_UNIT
                await self._respond(engine, body, common, job, renderers, response, echo_cost)

    async def _echoes(self, job: Job, tokenizer: Tokenizer, call: Call) -> list[Echo]:
        """Returns an echo for each choice. The choices of one prompt share theirs."""
        echoes: list[Echo] = []
        requests, size = job.requests, 0
        for choice, request in enumerate(requests):
            if choice == 0 or request.input is not requests[choice - 1].input:
                ids = job.prompt_ids(choice)
                work = functools.partial(Echo.of, request, ids, tokenizer)
                echo = await call.allowance.run(len(ids), work)
                rendered_bytes = len(to_json(echo.text))
            echoes.append(echo)
            size += rendered_bytes
            check_reply_bytes("echo", size, call.allowance.budget.max_reply_bytes)
        call.allowance.reserve(size)
        return echoes

    async def chat(self, raw: bytes, response: ResponseWriter) -> None:
        call = response.call
        body = await ChatBody.read(raw, call)
        with renaming_fields(**await run_request_work(call, body.field_names)):
            engine, served = self._pick(body, call)
            async with engine.generate(
                call,
                body.counts(1),
                lambda: body.requests(served),
                body.stream,
                priority=body.priority or 0,
            ) as job:
                kind = "chat.completion" + ".chunk" * body.stream
                common = self._common_fields(engine, body, f"chatcmpl-{call.id}", kind)
                if body.stream:
                    opening = {
                        "delta": {"role": "assistant", "content": ""},
                        "logprobs": None,
                        "finish_reason": None,
                    }
                    chunks = [common | {"choices": [{"index": i} | opening]} for i in range(body.n)]
                    if body.return_token_ids:
                        chunks[0]["prompt_token_ids"] = job.prompt_ids(0)
                    await response.events(chunks)
                renderers = [ChatRenderer(body, engine.tokenizer)] * body.num_candidates
                await self._respond(engine, body, common, job, renderers, response)

    def _pick(self, body: Body, call: Call) -> tuple[Engine, Served]:
        alias = body.model in _TGI_MODEL_NAMES and not self._models.owner_of(body.model)
        name = None if alias else body.model
        engine = self._models.pick(call, name, pb.GENERATE)
        return engine, Served(
            engine.adapters_for_model(name),
            engine.sampling_defaults,
            engine.model_info.limits.max_input_tokens,
            engine.model_info.limits.max_total_tokens,
            bool(engine.tokenizer.infill),
        )

    def _common_fields(self, engine: Engine, body: Body, id: str, kind: str) -> dict[str, Any]:
        """The fields that a response and each of its chunks begin with."""
        is_adapter = body.model in engine.pool.adapters.named
        model = body.model if is_adapter else engine.model_id
        return {
            "id": id,
            "object": kind,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": _FINGERPRINT,
        }

    async def _respond(
        self,
        engine: Engine,
        body: Body,
        common: dict[str, Any],
        job: Job,
        renderers: Sequence[CompletionRenderer | ChatRenderer],
        response: ResponseWriter,
        echo_cost: int = 0,
    ) -> None:
        """`echo_cost` is the work of rendering the echoed prompts, in the workers' units."""
        labels, choices = job.scaling_labels(), range(len(renderers))
        # A chat describes its one prompt beside the choices, and a completion in each of them.
        is_chat = isinstance(body, ChatBody)
        lists_prompt = body.return_token_ids or body.prompt_logprobs is not None
        undescribed = set(choices) if lists_prompt and not is_chat else set()
        if body.return_token_ids:
            echo_cost += sum(job.usage(choice).prompt_tokens for choice in choices) // 4

        def describe_prompt(first: Event) -> dict[str, Any]:
            ids = job.prompt_ids(first.choice)
            return prompt_fields(body, ids, first.prompt, engine.tokenizer)

        def render(events: Sequence[Event]) -> dict[str, Any]:
            first = events[0]
            choice = renderers[first.choice].render(events)
            if body.return_token_ids:
                choice["token_ids"] = (event.token.id for event in events if event.token)
            if first.choice in undescribed:
                undescribed.remove(first.choice)
                choice |= describe_prompt(first)
            return choice | {"scalings": scalings(labels, events)} if labels else choice

        run = response.call.allowance.run
        if body.stream:
            detailed = renderers[0].logprobs or labels is not None or body.return_token_ids
            response.stream = True
            encoder = ChunkEncoder(lambda event: common | {"choices": [render([event])]}, detailed)
            async for batch in job.batches():
                cost = sum([event.cost for event in batch])
                if echo_cost and any(event.offset == 0 for event in batch):
                    cost += echo_cost
                await response.events(await run(cost, functools.partial(encoder.encode_all, batch)))
            usage = [common | {"choices": [], "usage": _usage(body, job)}]
            await response.events(
                [*usage, _DONE] if body.stream_options.include_usage else [_DONE], last=True
            )
            return
        replies = await job.replies()

        def render_response() -> bytes:
            best = select_best(replies, body.num_candidates, body.n)
            numbered = (render(events) | {"index": index} for index, events in enumerate(best))
            prompt = describe_prompt(replies[0][0]) if lists_prompt and is_chat else {}
            return to_json(common | {"choices": numbered, "usage": _usage(body, job)} | prompt)

        await response.json(await run(job.cost + echo_cost, render_response))


def _usage(body: Body, job: Job) -> dict[str, Any]:
    usages = [job.usage(choice) for choice in range(len(job.requests))]
    firsts = usages[:: body.num_candidates]  # A prompt counts once, however many choices it has.
    prompt = sum(usage.prompt_tokens for usage in firsts)
    completion = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in firsts)},
        "completion_tokens_details": {
            "reasoning_tokens": sum(usage.reasoning_tokens for usage in usages)
        },
    }
