import functools
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from pydantic_core import to_json

from shardline_router.api.http.endpoint import Handler, Operation
from shardline_router.api.http.response import Dialect, Reply
from shardline_router.api.openai import responses as openai_responses
from shardline_router.api.openai.requests import ChatBody, CompletionBody
from shardline_router.api.openai.routes import OPENAI, OpenAi
from shardline_router.api.options import ApiOptions
from shardline_router.api.tgi import responses
from shardline_router.api.tgi.render import Writer
from shardline_router.api.tgi.requests import FIELDS, CompatBody, GenerateBody
from shardline_router.api.translation import json_object, on_request
from shardline_router.core.errors import ErrorKind, RequestError, fields_called, invalid
from shardline_router.core.request import ChoiceCounts, loss
from shardline_router.engine.engine import Engine
from shardline_router.runtime.workers import BYTES_PER_UNIT
from shardline_router.telemetry.calls import Call
from shardline_router.text.length import TokenLimit

_ERRORS = {
    ErrorKind.TOO_LARGE: (413, "validation"),
    ErrorKind.OVERLOADED: (429, "overloaded"),
    ErrorKind.FAILED: (424, "generation"),
    ErrorKind.UNAVAILABLE: (503, "incomplete_generation"),
}
_TELLING_KEYS = {"inputs", "messages", "prompt"}
_TIME_HEADERS = {
    "x-total-time": "",
    "x-validation-time": "validation_",
    "x-queue-time": "queue_",
    "x-inference-time": "inference_",
    "x-time-per-token": "mean_time_per_token_",
}


def _error(error: RequestError) -> tuple[responses.TgiError | None, int]:
    if error.kind is ErrorKind.UNAUTHENTICATED:
        return None, 401
    if error.kind in _ERRORS:
        status, kind = _ERRORS[error.kind]
        return {"error": str(error), "error_type": kind}, status
    if error.of_template:
        return {"error": f"Template error: {error}", "error_type": "template_error"}, 422
    if error.field in ("tools", "tool_choice"):
        return {"error": f"Tool error: {error}", "error_type": "tool_error"}, 422
    text = f"Input validation error: {error}"
    return {"error": text, "error_type": "validation"}, 422 if error.field else 400


TGI = Dialect("TGI", _error, responses.TgiError, refuses_in_stream=True)


class Tgi:
    def __init__(self, engine: Engine, options: ApiOptions, openai: OpenAi) -> None:
        self._engine, self._options, self._openai = engine, options, openai
        self._version = version("shardline")

    def operations(self) -> list[Operation]:
        def generating(
            path: str, summary: str, handle: Handler, body: Any, reply: Any, event: Any = None
        ) -> Operation:
            return Operation("POST", path, summary, handle, TGI, body, reply, event, generates=True)

        listed, event = list[responses.Generated], responses.StreamEvent
        completion = openai_responses.ChatCompletion | openai_responses.Completion
        either, either_error = listed | completion, responses.TgiError | OPENAI.error_shape
        return [
            generating(
                "/generate", "Continues a prompt.", self._generate, GenerateBody,
                responses.Generated,
            ),
            generating(
                "/generate_stream", "The same, token by token.", self._generate_stream,
                GenerateBody, None, event,
            ),
            generating("/", "Either, by `stream`.", self._compat, CompatBody, listed, event),
            Operation(
                "POST", "/invocations", "SageMaker's: /, a chat or a completion, by the body.",
                self._invoke, replace(TGI, error_shape=either_error),
                CompatBody | ChatBody | CompletionBody, either,
                event | completion, generates=True,
            ),
            Operation(
                "POST", "/tokenize", "Gives a prompt's tokens, with UTF-8 offsets.", self._tokenize,
                TGI, GenerateBody, list[responses.PlacedToken],
            ),
            Operation(
                "POST", "/chat_tokenize", "The same for a chat.", self._chat_tokenize, TGI,
                ChatBody, responses.ChatTokens, key=None,
            ),
            Operation(
                "GET", "/info", "Describes the model and the limits.", self._info, TGI,
                reply=responses.Info, key=None,
            ),
            *(
                Operation("GET", path, "200 if ready, else 503.", self._health, TGI, key=None)
                for path in ("/health", "/ping", "/")
            ),
        ]  # fmt: skip

    async def _generate(self, raw: bytes, reply: Reply) -> None:
        await self._run(await GenerateBody.read(raw, reply.call), reply, streams=False)

    async def _generate_stream(self, raw: bytes, reply: Reply) -> None:
        await self._run(await GenerateBody.read(raw, reply.call), reply, streams=True)

    async def _compat(self, raw: bytes, reply: Reply) -> None:
        body = await CompatBody.read(raw, reply.call)
        await self._run(body, reply, body.stream, compat=True)

    async def _invoke(self, raw: bytes, reply: Reply) -> None:
        keys = await on_request(reply.call, lambda: json_object(raw).keys() & _TELLING_KEYS)
        if "inputs" in keys or not ("messages" in keys or "prompt" in keys):
            return await self._compat(raw, reply)
        reply.dialect = OPENAI
        await (self._openai.chat if "messages" in keys else self._openai.complete)(raw, reply)

    async def _run(
        self, body: GenerateBody, reply: Reply, streams: bool, compat: bool = False
    ) -> None:
        engine, own, caps = self._engine, body.parameters, self._options.tgi_caps
        call, reply.streams = reply.call, streams
        info, limits = engine.model_info.info, engine.model_info.limits
        reply.headers["x-compute-type"] = f"{len(info.proportions)}-{info.kernels}"
        reply.headers["x-compute-characters"] = str(len(body.inputs))
        with fields_called(**FIELDS):
            body.check(streams)
            if (own.truncate or 0) > limits.max_input_tokens:
                raise invalid("truncate", f"must be at most {limits.max_input_tokens}")
            counts = ChoiceCounts(num_inputs=1, n=1, best_of=own.best_of)
            make_requests = functools.partial(body.requests, self._options.prefill_logprobs)
            async with engine.generate(call, counts, make_requests, streams, caps) as job:
                writer = Writer(body, job, engine.tokenizer, compat)
                prompt_size = len(body.inputs) // BYTES_PER_UNIT  # the reply may repeat it
                if streams:
                    async for batch in job.batches():
                        last = bool(batch[-1].finish)
                        size = sum([event.size for event in batch]) + prompt_size * last
                        render = functools.partial(writer.events, batch)
                        await reply.events(await call.allowance.run(size, render), last)
                    return
                replies = await job.replies()

        def whole() -> bytes:
            replies.sort(key=loss)
            result = writer.whole(replies)
            return to_json([result] if compat else result)

        document = await call.allowance.run(job.size + prompt_size, whole)
        seconds = reply.call.durations()
        reply.headers |= {
            "x-compute-time": f"{seconds['']:.6f}",
            "x-prompt-tokens": str(job.usage(0).prompt_tokens),
            "x-generated-tokens": str(len(replies[0])),
            **{name: str(int(1000 * seconds[part])) for name, part in _TIME_HEADERS.items()},
        }
        await reply.json(document)

    async def _tokenize(self, raw: bytes, reply: Reply) -> None:
        with self._engine.admit_tokenize_call() as limit:
            text = (await GenerateBody.read(raw, reply.call)).inputs
            tokens = await self._placed(text, True, "inputs", limit, reply.call)
        await reply.json(tokens)

    async def _chat_tokenize(self, raw: bytes, reply: Reply) -> None:
        call = reply.call
        with self._engine.admit_tokenize_call() as limit:
            body = await ChatBody.read(raw, call)
            text = await self._engine.input_processor.apply_chat_template(
                await on_request(call, body.chat), call
            )
            special = bool(body.add_special_tokens)
            tokens = await self._placed(text, special, "messages", limit, call)
        await reply.json(b'{"tokenize_response":%s,"templated_text":%s}' % (tokens, to_json(text)))

    async def _placed(
        self, text: str, add_special_tokens: bool, field: str, limit: TokenLimit, call: Call
    ) -> bytes:
        """The JSON of a list of shapes.PlacedToken."""

        def render(tokens: Iterator[tuple[int, int, int]]) -> bytes:
            data = text.encode()
            return to_json(
                {"id": id, "text": data[start:stop].decode(), "start": start, "stop": stop}
                for id, start, stop in tokens
            )

        return await self._engine.input_processor.tokenize_with_offsets(
            text, add_special_tokens, field, call, limit, render
        )

    async def _info(self, _: bytes, reply: Reply) -> None:
        limits, caps = self._engine.model_info.limits, self._options.tgi_caps
        most = limits.max_concurrent_requests
        info: responses.Info = {
            "model_id": self._engine.model_id,
            "model_sha": self._options.model_sha,
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": most,
            "max_best_of": min(caps.max_best_of, most),
            "max_stop_sequences": caps.max_stop_sequences,
            "max_input_tokens": limits.max_input_tokens,
            "max_total_tokens": limits.max_total_tokens,
            "validation_workers": 1,
            "max_client_batch_size": min(caps.max_client_batch_size, most),
            "router": "text-generation-router",
            "version": self._version,
            "sha": None,
            "docker_label": None,
        }
        await reply.json(info)

    async def _health(self, _: bytes, reply: Reply) -> None:
        if reason := self._engine.unready:
            await reply.json(
                {"error": "unhealthy", "error_type": "healthcheck", "reason": reason}, 503
            )
        else:
            await reply.json(None)
