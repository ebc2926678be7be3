import functools
from importlib.metadata import version
from typing import Any

from shardline_router import validation
from shardline_router.api.document import json_object
from shardline_router.api.http import Dialect, Handler, Operation, Reply
from shardline_router.api.openai import shapes as openai_shapes
from shardline_router.api.openai.routes import OPENAI, OpenAi
from shardline_router.api.openai.schema import ChatBody, CompletionBody
from shardline_router.api.options import ApiOptions
from shardline_router.api.tgi import shapes
from shardline_router.api.tgi.replies import Writer
from shardline_router.api.tgi.schema import FIELDS, CompatBody, GenerateBody
from shardline_router.engine import BYTES_A_UNIT, Engine
from shardline_router.errors import Kind, RequestError, fields_called, invalid
from shardline_router.request import loss

_ERRORS = {
    Kind.TOO_LARGE: (413, "validation"),
    Kind.OVERLOADED: (429, "overloaded"),
    Kind.FAILED: (424, "generation"),
    Kind.UNAVAILABLE: (503, "incomplete_generation"),
}
_TIME_HEADERS = {
    "x-total-time": "",
    "x-validation-time": "validation_",
    "x-queue-time": "queue_",
    "x-inference-time": "inference_",
    "x-time-per-token": "mean_time_per_token_",
}


def _error(error: RequestError) -> tuple[shapes.TgiError, int]:
    if error.kind in _ERRORS:
        status, kind = _ERRORS[error.kind]
        return {"error": str(error), "error_type": kind}, status
    if error.of_template:
        return {"error": f"Template error: {error}", "error_type": "template_error"}, 422
    if error.field in ("tools", "tool_choice"):
        return {"error": f"Tool error: {error}", "error_type": "tool_error"}, 422
    text = f"Input validation error: {error}"
    return {"error": text, "error_type": "validation"}, 422 if error.field else 400


async def _send_error(error: RequestError, reply: Reply) -> None:
    await reply.json(*((None, 401) if error.kind is Kind.UNAUTHENTICATED else _error(error)))


async def _stream_error(error: RequestError, reply: Reply) -> None:
    await reply.events([_error(error)[0]], last=True)


TGI = Dialect("TGI", _send_error, shapes.TgiError)


class Tgi:
    def __init__(self, engine: Engine, options: ApiOptions, openai: OpenAi) -> None:
        self._engine, self._options, self._openai = engine, options, openai

    def operations(self) -> list[Operation]:
        def generating(
            path: str, summary: str, handle: Handler, body: Any, reply: Any, event: Any = None
        ) -> Operation:
            return Operation("POST", path, summary, handle, TGI, body, reply, event, generates=True)

        listed, event = list[shapes.Generated], shapes.StreamEvent
        either = listed | openai_shapes.ChatCompletion | openai_shapes.Completion
        return [
            generating(
                "/generate", "Continues a prompt.", self._generate, GenerateBody, shapes.Generated
            ),
            generating(
                "/generate_stream", "The same, token by token.", self._generate_stream,
                GenerateBody, None, event,
            ),
            generating("/", "Either, by `stream`.", self._compat, CompatBody, listed, event),
            Operation(
                "POST", "/invocations", "SageMaker's: /, a chat or a completion, by the body.",
                self._invoke, Dialect("TGI", _send_error, shapes.TgiError | OPENAI.error_shape),
                CompatBody | ChatBody | CompletionBody, either,
                event | openai_shapes.ChatCompletion | openai_shapes.Completion, generates=True,
            ),
            Operation(
                "POST", "/tokenize", "Gives a prompt's tokens, with UTF-8 offsets.", self._tokenize,
                TGI, GenerateBody, list[shapes.PlacedToken],
            ),
            Operation(
                "POST", "/chat_tokenize", "The same for a chat.", self._chat_tokenize, TGI,
                ChatBody, shapes.ChatTokens, key=None,
            ),
            Operation(
                "GET", "/info", "Describes the model and the limits.", self._info, TGI,
                reply=shapes.Info, key=None,
            ),
            *(
                Operation("GET", path, "200 if ready, else 503.", self._health, TGI, key=None)
                for path in ("/health", "/ping", "/")
            ),
        ]  # fmt: skip

    async def _generate(self, raw: bytes, reply: Reply) -> None:
        await self._run(await GenerateBody.read(raw, self._engine), reply, streams=False)

    async def _generate_stream(self, raw: bytes, reply: Reply) -> None:
        await self._run(await GenerateBody.read(raw, self._engine), reply, streams=True)

    async def _compat(self, raw: bytes, reply: Reply) -> None:
        body = await CompatBody.read(raw, self._engine)
        await self._run(body, reply, body.stream, compat=True)

    async def _invoke(self, raw: bytes, reply: Reply) -> None:
        keys = json_object(raw)
        if "inputs" in keys or not ("messages" in keys or "prompt" in keys):
            return await self._compat(raw, reply)
        reply.on_error = OPENAI.send_error
        await (self._openai.chat if "messages" in keys else self._openai.complete)(raw, reply)

    async def _run(
        self, body: GenerateBody, reply: Reply, streams: bool, compat: bool = False
    ) -> None:
        engine, own, caps = self._engine, body.parameters, self._options.tgi_caps
        reply.on_error = _stream_error if streams else _send_error
        info, limits = engine.served.info, engine.served.limits
        reply.headers["x-compute-type"] = f"{len(info.proportions)}-{info.kernels}"
        reply.headers["x-compute-characters"] = str(len(body.inputs))
        with fields_called(**FIELDS):
            body.check(streams)
            if (own.truncate or 0) > limits.max_input_tokens:
                raise invalid("truncate", f"must be at most {limits.max_input_tokens}")
            validation.check_choices(1, 1, own.best_of, streams, caps)
            engine.check_room(own.best_of)
            requests = body.requests(self._options.prefill_logprobs)
            async with engine.generate(requests, reply.call, caps) as job:
                writer = Writer(body, job.generations, engine.tokenizer, compat)
                if streams:
                    async for batch in job.batches():
                        await reply.events(map(writer.event, batch), bool(batch[-1].finish))
                    return
                replies = sorted(await job.replies(), key=loss)
        size = sum(event.size for events in replies for event in events)
        result = await engine.offload(size, functools.partial(writer.whole, replies))
        seconds = reply.call.durations()
        reply.headers |= {
            "x-compute-time": f"{seconds['']:.6f}",
            "x-prompt-tokens": str(job.generations[0].prompt_length),
            "x-generated-tokens": str(len(replies[0])),
            **{name: str(int(1000 * seconds[part])) for name, part in _TIME_HEADERS.items()},
        }
        await reply.json([result] if compat else result)

    async def _tokenize(self, raw: bytes, reply: Reply) -> None:
        with self._engine.tokenizing():
            tokens = await self._placed((await GenerateBody.read(raw, self._engine)).inputs, True)
        await reply.json(tokens)

    async def _chat_tokenize(self, raw: bytes, reply: Reply) -> None:
        with self._engine.tokenizing():
            body = await ChatBody.read(raw, self._engine)
            text = await self._engine.render(
                await self._engine.offload(len(raw) // BYTES_A_UNIT, body.chat)
            )
            tokens = await self._placed(text, bool(body.add_special_tokens))
        await reply.json({"tokenize_response": tokens, "templated_text": text})

    async def _placed(self, text: str, add_special_tokens: bool) -> list[shapes.PlacedToken]:
        def work() -> list[shapes.PlacedToken]:
            data = text.encode()
            return [
                {"id": id, "text": data[start:stop].decode(), "start": start, "stop": stop}
                for id, start, stop in self._engine.tokenizer.spans(text, add_special_tokens)
            ]

        return await self._engine.offload(len(text), work)

    async def _info(self, _: bytes, reply: Reply) -> None:
        limits, caps = self._engine.served.limits, self._options.tgi_caps
        most = limits.max_concurrent_requests
        info: shapes.Info = {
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
            "version": version("shardline"),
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
