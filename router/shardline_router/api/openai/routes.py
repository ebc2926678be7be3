"""The handlers of OpenAI's routes, and the form of its errors."""

import functools
import time
from collections.abc import Sequence
from importlib.metadata import version
from itertools import zip_longest
from typing import Any

from pydantic_core import to_json

from shardline_router.api.http.endpoint import STATUSES, Operation
from shardline_router.api.http.response import ErrorFormat, ResponseWriter
from shardline_router.api.openai import responses
from shardline_router.api.openai.chunks import ChunkEncoder
from shardline_router.api.openai.render import ChatRenderer, CompletionRenderer, Echo, scalings
from shardline_router.api.openai.requests import Body, ChatBody, CompletionBody
from shardline_router.api.translation import run_request_work
from shardline_router.core.errors import ErrorKind, RequestError, renaming_fields
from shardline_router.core.limits import check_reply_bytes
from shardline_router.core.reply import Event, select_best
from shardline_router.core.request import AdapterUse
from shardline_router.engine.engine import Engine
from shardline_router.generation.job import Job
from shardline_router.runtime.workers import BYTES_PER_UNIT
from shardline_router.telemetry.calls import Call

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
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": code}}


OPENAI = ErrorFormat(
    "OpenAI",
    lambda error: (error_body(error), STATUSES[error.kind]),
    responses.OpenAiError,
    (_DONE,),
)


class OpenAiRoutes:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._created = engine, int(time.time())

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
                "GET", "/v1/models", "Lists the model and its adapters.", self._models, OPENAI,
                response_schema=responses.Models,
            ),
        ]  # fmt: skip

    async def _models(self, _: bytes, response: ResponseWriter) -> None:
        model = {
            "id": self._engine.model_id,
            "object": "model",
            "created": self._created,
            "owned_by": "shardline",
            "max_model_len": self._engine.model_info.limits.max_total_tokens,
        }
        adapters = list(self._engine.pool.adapters.named.items())

        def render() -> bytes:
            more = (
                model | {"id": name, "parent": model["id"], "kind": adapter.info.kind}
                for name, adapter in adapters
            )
            return to_json({"object": "list", "data": [model, *more]})

        await response.json(await response.call.allowance.run(len(adapters), render))

    async def complete(self, raw: bytes, response: ResponseWriter) -> None:
        engine, call = self._engine, response.call
        body = await CompletionBody.read(raw, call)
        names = {"token_ids": "prompt", "inputs": "prompt", "top_logprobs": "logprobs"}
        constraint, _ = await run_request_work(call, body.constraint)
        with renaming_fields(**names, constraint=constraint):
            model_adapters, can_infill = self._model_adapters(body), bool(engine.tokenizer.infill)
            async with engine.generate(
                call,
                body.counts(len(body.inputs())),
                lambda: body.requests(model_adapters, can_infill),
                body.stream,
            ) as job:
                echoes = await self._echoes(job, call) if body.echo else []
                renderers = [
                    CompletionRenderer(body, request, engine.tokenizer, echo)
                    for request, echo in zip_longest(job.requests, echoes)
                ]
                common = self._common_fields(body, f"cmpl-{call.id}", "text_completion")
                echo_cost = sum(len(echo.text) for echo in echoes) // BYTES_PER_UNIT
                await self._respond(body, common, job, renderers, response, echo_cost)

    async def _echoes(self, job: Job, call: Call) -> list[Echo]:
        """Returns an echo for each choice. The choices of one prompt share theirs."""
        echoes: list[Echo] = []
        requests, tokenizer, size = job.requests, self._engine.tokenizer, 0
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
        engine, call = self._engine, response.call
        body = await ChatBody.read(raw, call)
        # Errors must name the fields as this caller wrote them.
        limit_field = (
            "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        )
        constraint_field, _ = await run_request_work(call, body.constraint)
        with renaming_fields(max_tokens=limit_field, constraint=constraint_field):
            model_adapters = self._model_adapters(body)
            async with engine.generate(
                call, body.counts(1), lambda: body.requests(model_adapters), body.stream
            ) as job:
                kind = "chat.completion" + ".chunk" * body.stream
                common = self._common_fields(body, f"chatcmpl-{call.id}", kind)
                if body.stream:
                    opening = {
                        "delta": {"role": "assistant", "content": ""},
                        "logprobs": None,
                        "finish_reason": None,
                    }
                    await response.events(
                        [common | {"choices": [{"index": i} | opening]} for i in range(body.n)]
                    )
                renderers = [ChatRenderer(body, engine.tokenizer)] * body.num_candidates
                await self._respond(body, common, job, renderers, response)

    def _model_adapters(self, body: Body) -> list[AdapterUse]:
        alias = (
            body.model in _TGI_MODEL_NAMES and body.model not in self._engine.pool.adapters.named
        )
        return self._engine.adapters_for_model(None if alias else body.model)

    def _common_fields(self, body: Body, id: str, kind: str) -> dict[str, Any]:
        """The fields that a response and each of its chunks begin with."""
        is_adapter = body.model in self._engine.pool.adapters.named
        model = body.model if is_adapter else self._engine.model_id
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
        common: dict[str, Any],
        job: Job,
        renderers: Sequence[CompletionRenderer | ChatRenderer],
        response: ResponseWriter,
        echo_cost: int = 0,
    ) -> None:
        """`echo_size` is the work of rendering the echoed prompts, in the workers' units."""
        labels = job.scaling_labels()

        def render(events: Sequence[Event]) -> dict[str, Any]:
            choice = renderers[events[0].choice].render(events)
            return choice | {"scalings": scalings(labels, events)} if labels else choice

        run = response.call.allowance.run
        if body.stream:
            detailed = renderers[0].logprobs or labels is not None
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
            return to_json(common | {"choices": numbered, "usage": _usage(body, job)})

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
    }
