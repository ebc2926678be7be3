"""The handlers of TGI's routes, and the form of its errors."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from pydantic_core import to_json

from shardline_proto import shard_pb2 as pb
from shardline_router.api.http.endpoint import Handler, Operation
from shardline_router.api.http.response import ErrorFormat, ResponseWriter
from shardline_router.api.openai import responses as openai_responses
from shardline_router.api.openai.requests import ChatBody, CompletionBody
from shardline_router.api.openai.routes import OPENAI, OpenAiRoutes
from shardline_router.api.openai.tokenizing import TokenizeBody, TokenizeChatBody, TokenizerRoutes
from shardline_router.api.options import ApiOptions
from shardline_router.api.tgi import responses
from shardline_router.api.tgi.render import TgiRenderer
from shardline_router.api.tgi.requests import FIELD_NAMES, CompatBody, GenerateBody
from shardline_router.api.translation import error_message, json_object, run_request_work
from shardline_router.core.errors import ErrorKind, RequestError, invalid, renaming_fields
from shardline_router.core.reply import mean_negative_logprob
from shardline_router.core.request import ChoiceCounts
from shardline_router.engine.engine import Engine
from shardline_router.engine.models import Models
from shardline_router.runtime.workers import BYTES_PER_UNIT
from shardline_router.telemetry.calls import Call
from shardline_router.text.length import TokenLimit

_ERRORS = {
    ErrorKind.TOO_LARGE: (413, "validation"),
    ErrorKind.OVERLOADED: (429, "overloaded"),
    ErrorKind.FAILED: (424, "generation"),
    ErrorKind.UNAVAILABLE: (503, "incomplete_generation"),
}
_PIPELINES = {  # the Hub's names for the tasks
    pb.GENERATE: "text-generation",
    pb.EMBED: "feature-extraction",
    pb.CLASSIFY: "text-classification",
}
_TIME_HEADERS = {  # The values are keys of `Call.durations`.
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
    if error.is_template_error:
        return {"error": f"Template error: {error}", "error_type": "template_error"}, 422
    if error.field in ("tools", "tool_choice"):
        return {"error": f"Tool error: {error}", "error_type": "tool_error"}, 422
    text = f"Input validation error: {error_message(error)}"
    return {"error": text, "error_type": "validation"}, 422 if error.field else 400


TGI = ErrorFormat("TGI", _error, responses.TgiError, refuses_in_stream=True)


async def _input_key(raw: bytes, response: ResponseWriter) -> str:
    """Tells TGI's body from a chat and a completion, whose errors take OpenAI's form."""

    def find() -> str:
        body = json_object(raw)
        return next((key for key in ("inputs", "messages", "prompt") if key in body), "inputs")

    if (key := await run_request_work(response.call, find)) != "inputs":
        response.error_format = OPENAI
    return key


class TgiRoutes:
    def __init__(self, models: Models, options: ApiOptions, openai: OpenAiRoutes) -> None:
        self._models, self._options, self._openai = models, options, openai
        self._tokenizer_routes = TokenizerRoutes(models)
        self._version = version("shardline")

    def operations(self) -> list[Operation]:
        def generating(
            path: str, summary: str, handle: Handler, body: Any, response: Any, event: Any = None
        ) -> Operation:
            return Operation(
                "POST", path, summary, handle, TGI, body, response, event, generates=True
            )

        listed, event = list[responses.Generated], responses.StreamEvent
        completion = openai_responses.ChatCompletion | openai_responses.Completion
        either, either_error = listed | completion, responses.TgiError | OPENAI.error_schema
        return [
            generating(
                "/generate", "Continues a prompt.", self._generate, GenerateBody,
                responses.Generated,
            ),
            generating(
                "/generate_stream", "Continues a prompt, as a stream.", self._generate_stream,
                GenerateBody, None, event,
            ),
            generating(
                "/", "Continues a prompt, as a stream if `stream` is set.", self._compat,
                CompatBody, listed, event,
            ),
            Operation(
                "POST", "/invocations", "For SageMaker: takes a TGI, chat or completion body.",
                self._invoke, replace(TGI, error_schema=either_error),
                CompatBody | ChatBody | CompletionBody, either,
                event | completion, generates=True,
            ),
            Operation(
                "POST", "/tokenize", "Lists a prompt's tokens. Takes TGI's body or vLLM's.",
                self._tokenize, replace(TGI, error_schema=either_error),
                GenerateBody | TokenizeBody | TokenizeChatBody,
                list[responses.PlacedToken] | openai_responses.Tokenized,
            ),
            *self._tokenizer_routes.operations(),
            Operation(
                "POST", "/chat_tokenize", "Lists a chat's tokens.", self._chat_tokenize, TGI,
                ChatBody, responses.ChatTokens, key=None,
            ),
            Operation(
                "GET", "/info", "Describes a model and its limits.", self._info, TGI,
                response_schema=responses.Info, key=None,
                query={"model": "Default: the first that generates."},
            ),
            *(
                Operation(
                    "GET", path, "200 if ready, else 503.", self._health, TGI, key=None,
                    query={"model": "Asks about this model alone."},
                )
                for path in ("/health", "/ping", "/")
            ),
        ]  # fmt: skip

    async def _generate(self, raw: bytes, response: ResponseWriter) -> None:
        await self._run(await GenerateBody.read(raw, response.call), response, stream=False)

    async def _generate_stream(self, raw: bytes, response: ResponseWriter) -> None:
        await self._run(await GenerateBody.read(raw, response.call), response, stream=True)

    async def _compat(self, raw: bytes, response: ResponseWriter) -> None:
        body = await CompatBody.read(raw, response.call)
        await self._run(body, response, body.stream, compat=True)

    async def _invoke(self, raw: bytes, response: ResponseWriter) -> None:
        key = await _input_key(raw, response)
        handlers = {"messages": self._openai.chat, "prompt": self._openai.complete}
        await handlers.get(key, self._compat)(raw, response)

    async def _run(
        self, body: GenerateBody, response: ResponseWriter, stream: bool, compat: bool = False
    ) -> None:
        call, parameters, response.stream = response.call, body.parameters, stream
        # TGI's bodies name no model, but an adapter says which one is meant.
        owner = self._models.owner_of(parameters.adapter_id or "")
        engine = self._models.pick(call, owner.model_id if owner else None, pb.GENERATE)
        caps = engine.options.tgi_caps
        info, limits = engine.model_info.info, engine.model_info.limits
        response.headers["x-compute-type"] = f"{len(info.proportions)}-{info.kernels}"
        response.headers["x-compute-characters"] = str(len(body.inputs))
        with renaming_fields(**FIELD_NAMES):
            body.check(stream)
            if (parameters.truncate or 0) > limits.max_input_tokens:
                raise invalid("truncate", f"must be at most {limits.max_input_tokens}")
            counts = ChoiceCounts(num_inputs=1, n=1, best_of=parameters.best_of)
            make_requests = functools.partial(body.requests, self._options.prefill_logprobs)
            async with engine.generate(
                call, counts, make_requests, stream, caps, priority=parameters.priority or 0
            ) as job:
                renderer = TgiRenderer(body, job, engine.tokenizer, compat)
                prompt_cost = len(body.inputs) // BYTES_PER_UNIT  # The response may repeat it.
                if stream:
                    async for batch in job.batches():
                        last = bool(batch[-1].finish)
                        cost = sum([event.cost for event in batch]) + prompt_cost * last
                        render = functools.partial(renderer.events, batch)
                        await response.events(await call.allowance.run(cost, render), last)
                    return
                replies = await job.replies()

        def render_response() -> bytes:
            replies.sort(key=mean_negative_logprob)
            result = renderer.response(replies)
            return to_json([result] if compat else result)

        document = await call.allowance.run(job.cost + prompt_cost, render_response)
        seconds = response.call.durations()
        response.headers |= {
            "x-compute-time": f"{seconds['']:.6f}",
            "x-prompt-tokens": str(job.usage(0).prompt_tokens),
            "x-generated-tokens": str(len(replies[0])),
            **{name: str(int(1000 * seconds[part])) for name, part in _TIME_HEADERS.items()},
        }
        await response.json(document)

    async def _tokenize(self, raw: bytes, response: ResponseWriter) -> None:
        call = response.call
        if (key := await _input_key(raw, response)) != "inputs":
            kind = TokenizeBody if key == "prompt" else TokenizeChatBody
            return await self._tokenizer_routes.tokenize(kind, raw, response)
        text = (await GenerateBody.read(raw, call)).inputs
        engine = self._models.pick(call, None)
        with engine.admit_tokenize_call(call) as limit:
            tokens = await self._tokens_with_offsets(engine, text, True, "inputs", limit, call)
        await response.json(tokens)

    async def _chat_tokenize(self, raw: bytes, response: ResponseWriter) -> None:
        call = response.call
        body = await ChatBody.read(raw, call)
        # TGI ignores `model` here, so its clients send anything.
        owner = self._models.owner_of(body.model or "")
        engine = self._models.pick(call, owner.model_id if owner else None)
        with engine.admit_tokenize_call(call) as limit:
            text = await engine.input_processor.apply_chat_template(
                await run_request_work(call, body.chat), call
            )
            special = bool(body.add_special_tokens)
            tokens = await self._tokens_with_offsets(engine, text, special, "messages", limit, call)
        await response.json(
            b'{"tokenize_response":%s,"templated_text":%s}' % (tokens, to_json(text))
        )

    async def _tokens_with_offsets(
        self,
        engine: Engine,
        text: str,
        add_special_tokens: bool,
        field: str,
        limit: TokenLimit,
        call: Call,
    ) -> bytes:
        """Tokenizes the text, and returns the JSON of a list of `PlacedToken`s."""

        def render(tokens: Iterator[tuple[int, int, int]]) -> bytes:
            data = text.encode()
            return to_json(
                {"id": id, "text": data[start:stop].decode(), "start": start, "stop": stop}
                for id, start, stop in tokens
            )

        return await engine.input_processor.tokenize_with_offsets(
            text, add_special_tokens, field, call, limit, render
        )

    def _queried(self, response: ResponseWriter) -> Engine | None:
        if not (name := response.query_params.get("model")):
            return None
        response.error_format = OPENAI  # TGI has no such parameter, and its errors have no 404.
        return self._models.find(name)

    async def _info(self, _: bytes, response: ResponseWriter) -> None:
        engine = self._queried(response) or self._models.find(None)
        limits, caps = engine.model_info.limits, engine.options.tgi_caps
        max_requests = limits.max_concurrent_requests
        info: responses.Info = {
            "model_id": engine.model_id,
            "model_sha": engine.options.model_sha,
            "model_pipeline_tag": _PIPELINES[engine.task],
            "max_concurrent_requests": max_requests,
            "max_best_of": min(caps.max_best_of, max_requests),
            "max_stop_sequences": caps.max_stop_sequences,
            "max_input_tokens": limits.max_input_tokens,
            "max_total_tokens": limits.max_total_tokens,
            "validation_workers": 1,
            "max_client_batch_size": min(caps.max_client_batch_size, max_requests),
            "router": "text-generation-router",
            "version": self._version,
            "sha": None,
            "docker_label": None,
            "models": [
                {
                    "model_id": e.model_id,
                    "model_pipeline_tag": _PIPELINES[e.task],
                    "ready": not e.unready,
                }
                for e in self._models
            ],
        }
        await response.json(info)

    async def _health(self, _: bytes, response: ResponseWriter) -> None:
        if reason := (self._queried(response) or self._models).unready:
            await response.json(
                {"error": "unhealthy", "error_type": "healthcheck", "reason": reason}, 503
            )
        else:
            await response.json(None)
