"""The handlers of Anthropic's routes, and the form of its errors."""

import functools

from shardline_proto import shard_pb2 as pb
from shardline_router.api.http.endpoint import STATUSES, Operation
from shardline_router.api.http.response import ErrorFormat, ResponseWriter
from shardline_router.api.messages import render, responses
from shardline_router.api.messages.requests import CountTokensBody, MessagesBody
from shardline_router.api.messages.stream import BlockEncoder, named
from shardline_router.api.options import ApiOptions
from shardline_router.api.translation import run_request_work
from shardline_router.core.errors import ErrorKind, RequestError, renaming_fields
from shardline_router.core.reply import merge_parts
from shardline_router.core.request import ChoiceCounts
from shardline_router.engine.models import Models
from shardline_router.generation.job import Job

_ONE_REPLY = ChoiceCounts(1, 1, 1)
_TYPES = {
    ErrorKind.UNAUTHENTICATED: "authentication_error",
    ErrorKind.NOT_FOUND: "not_found_error",
    ErrorKind.OVERLOADED: "rate_limit_error",
    ErrorKind.UNAVAILABLE: "overloaded_error",
    ErrorKind.FAILED: "api_error",
}


def _describe(error: RequestError) -> tuple[responses.MessagesError, int]:
    message = str(error)
    if overflow := error.context_overflow:
        # Agents look for these words and numbers, and then shorten their history.
        tokens, limit = overflow
        message = f"prompt is too long: {tokens} tokens > {limit} maximum. {message}"
    kind = _TYPES.get(error.kind, "invalid_request_error")
    problem: responses.MessagesProblem = {"type": kind, "message": message}
    if error.field == "thread":
        # On this code, the tool runner of the `anthropic` package sends whole histories instead.
        problem["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": problem}, STATUSES[error.kind]


ANTHROPIC = ErrorFormat("Anthropic", _describe, responses.MessagesError, event_name="error")


class MessagesRoutes:
    def __init__(self, models: Models, options: ApiOptions) -> None:
        self._models = models

    def operations(self) -> list[Operation]:
        return [
            Operation(
                "POST", "/v1/messages", "Answers a conversation.", self._create, ANTHROPIC,
                MessagesBody, responses.MessagesReply, responses.MessagesEvent, generates=True,
            ),
            Operation(
                "POST", "/v1/messages/count_tokens", "Counts a conversation's prompt tokens.",
                self._count_tokens, ANTHROPIC, CountTokensBody, responses.MessagesTokenCount,
            ),
        ]  # fmt: skip

    async def _create(self, raw: bytes, response: ResponseWriter) -> None:
        call = response.call
        response.headers["request-id"] = call.id
        body = await MessagesBody.read(raw, call)
        engine = self._models.pick(call, body.model, pb.GENERATE)
        adapters = engine.adapters_for_model(body.model)
        with renaming_fields(**body.field_names):
            async with engine.generate(
                call,
                _ONE_REPLY,
                lambda: [body.request(adapters, engine.sampling_defaults)],
                body.stream,
                priority=body.priority,
            ) as job:
                respond = _stream_message if body.stream else _send_message
                await respond(body, body.model or engine.model_id, job, response)

    async def _count_tokens(self, raw: bytes, response: ResponseWriter) -> None:
        call = response.call
        response.headers["request-id"] = call.id
        body = await CountTokensBody.read(raw, call)
        engine = self._models.pick(call, body.model, pb.GENERATE)
        with (
            engine.admit_tokenize_call(call) as limit,
            renaming_fields(continue_final_message="messages"),
        ):
            chat = await run_request_work(call, body.chat)
            prompt = await engine.input_processor.tokenize(chat, None, call, limit)
        await response.json({"input_tokens": len(prompt.ids)})


async def _send_message(body: MessagesBody, model: str, job: Job, response: ResponseWriter) -> None:
    (events,) = await job.replies()
    call, counts = response.call, job.usage(0)

    def work() -> bytes:
        message = render.empty_message(f"msg_{call.id}", model, counts)
        content = [render.block(part, body.omits_thinking) for part in merge_parts(events)]
        stop = render.stop(events[-1], counts, body.max_tokens)
        return render.encoded({**message, "content": content, **stop})

    await response.json(await call.allowance.run(job.cost, work))


async def _stream_message(
    body: MessagesBody, model: str, job: Job, response: ResponseWriter
) -> None:
    call, started = response.call, False
    eager_tools = {tool.name for tool in body.tools if tool.eager_input_streaming}
    encoder = BlockEncoder(body.omits_thinking, eager_tools)
    response.stream = True
    async for batch in job.batches():
        events = await call.allowance.run(len(batch), functools.partial(encoder.encode_all, batch))
        if not started:
            # It waits for the first token, because only then are the cached tokens known.
            counts = job.usage(0)._replace(completion_tokens=0, reasoning_tokens=0)
            message = render.empty_message(f"msg_{call.id}", model, counts)
            events.insert(0, named("message_start", message=message))
            started = True
        if finished := batch[-1].finish is not None:
            counts = job.usage(0)
            stop = render.stop(batch[-1], counts, body.max_tokens)
            events.append(named("message_delta", delta=stop, usage=render.usage(counts)))
            events.append(named("message_stop"))
        if events:
            await response.events(events, last=finished)
