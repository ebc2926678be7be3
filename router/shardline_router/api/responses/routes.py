"""The handlers of the Responses API's routes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import from_json, to_json

from shardline_proto import shard_pb2 as pb
from shardline_router.api.auth import Keys
from shardline_router.api.http.endpoint import Operation
from shardline_router.api.http.response import ResponseWriter
from shardline_router.api.openai.routes import OPENAI
from shardline_router.api.options import ApiOptions
from shardline_router.api.responses import schemas
from shardline_router.api.responses.render import ResponseRenderer
from shardline_router.api.responses.requests import ResponsesBody, Turn
from shardline_router.api.responses.store import ResponseStore, StoredResponse, TenantStores, locate
from shardline_router.api.translation import run_request_work
from shardline_router.core.errors import excerpt, invalid, renaming_fields
from shardline_router.core.parsing import parsed_bytes
from shardline_router.core.request import ChoiceCounts
from shardline_router.engine.models import Models
from shardline_router.generation.job import Job
from shardline_router.runtime.workers import BYTES_PER_UNIT
from shardline_router.telemetry.calls import Call

_FIELDS = {"messages": "input", "max_tokens": "max_output_tokens", "constraint": "text.format"}
_DEFAULT_PAGE, _MAX_PAGE = 20, 100
_PAGING = {
    "limit": f"From 1 to {_MAX_PAGE} items. Default: {_DEFAULT_PAGE}.",
    "order": '"asc", or by default "desc".',
    "after": "The id of the last item of the page before.",
}
_LOGPROB_COPIES = 4  # A stream's closing events list all of the logprobs this many times.


class ResponsesRoutes:
    def __init__(self, models: Models, options: ApiOptions, keys: Keys) -> None:
        self._models, self._stores = models, TenantStores(options.response_store_bytes)
        keys.watch_names(self._stores.keep_only)

    def operations(self) -> list[Operation]:
        return [
            Operation(
                "POST", "/v1/responses", "Answers input items.", self._create, OPENAI,
                ResponsesBody, schemas.ResponseObject, schemas.ResponseEvent, generates=True,
            ),
            Operation(
                "POST", "/v1/responses/input_tokens", "Counts a response's input tokens.",
                self._count, OPENAI, ResponsesBody, schemas.InputTokenCount,
            ),
            Operation(
                "GET", "/v1/responses/{id}", "Returns a stored response.", self._get, OPENAI,
                response_schema=schemas.ResponseObject,
            ),
            Operation(
                "DELETE", "/v1/responses/{id}", "Deletes a stored response.", self._delete, OPENAI,
                response_schema=schemas.DeletedResponse,
            ),
            Operation(
                "GET", "/v1/responses/{id}/input_items", "Lists a stored response's input.",
                self._input_items, OPENAI, response_schema=schemas.ResponseItems, query=_PAGING,
            ),
        ]  # fmt: skip

    def _store(self, call: Call) -> ResponseStore:
        return self._stores.of(call.tenant.name)

    async def _create(self, raw: bytes, response: ResponseWriter) -> None:
        call = response.call
        turn, history = await self._read(raw, call)
        engine = self._models.pick(call, turn.body.model, pb.GENERATE)
        with renaming_fields(**_FIELDS):
            adapters = engine.adapters_for_model(turn.body.model)
            async with engine.generate(
                call,
                ChoiceCounts(1, 1, 1),
                lambda: [turn.request(adapters, engine.sampling_defaults)],
                turn.body.stream,
                priority=turn.body.priority or 0,
            ) as job:
                model = adapters[0].name if adapters else engine.model_id
                renderer = await run_request_work(
                    call, lambda: ResponseRenderer(turn, job.requests[0], model, engine.tokenizer)
                )
                if turn.body.stream:
                    await _stream(job, renderer, turn.body.logprobs, response)
                else:
                    (events,) = await job.replies()
                    await call.allowance.run(job.cost, lambda: renderer.add(events))
                # It is stored first, as a client may continue it the moment that it ends.
                body = await self._render_and_store(turn, history, job, renderer, call)
                if turn.body.stream:
                    await response.events([renderer.last_event(body)], last=True)
                else:
                    await response.json(body)

    async def _read(self, raw: bytes, call: Call) -> tuple[Turn, list[StoredResponse]]:
        """Parses the body, and the stored items that it names. Those count as part of the call."""
        body = await ResponsesBody.read(raw, call)
        references = await run_request_work(call, body.references)
        history = self._store(call).history(body.previous_response_id)
        referenced = self._store(call).items(references, "input")
        earlier = [item for response in history for item in response.items]
        if stored := earlier + [referenced[id] for id in references]:
            size = sum(map(len, stored))
            call.allowance.reserve(size)  # This bounds the work of the estimate.
            call.request_bytes += size
            estimate = await run_request_work(call, lambda: sum(map(parsed_bytes, stored)))
            call.allowance.reserve(estimate)
        return await run_request_work(call, lambda: Turn(body, earlier, referenced)), history

    async def _render_and_store(
        self,
        turn: Turn,
        history: Sequence[StoredResponse],
        job: Job,
        renderer: ResponseRenderer,
        call: Call,
    ) -> bytes:
        """Returns the response's JSON, whose `store` says whether it really was stored."""
        usage, cost = job.usage(0), job.cost + call.request_bytes // BYTES_PER_UNIT
        if turn.body.store and self._store(call).capacity:
            stored = await call.allowance.run(
                cost, lambda: turn.stored(renderer.body(usage, stored=True), renderer.outputs())
            )
            if self._store(call).add(stored, history):
                return stored.body
        return await call.allowance.run(cost, lambda: renderer.body(usage, stored=False))

    async def _count(self, raw: bytes, response: ResponseWriter) -> None:
        call = response.call
        turn, _ = await self._read(raw, call)
        engine = self._models.pick(call, turn.body.model, pb.GENERATE)
        with engine.admit_tokenize_call(call) as limit, renaming_fields(**_FIELDS):
            chat = await run_request_work(call, turn.chat)
            prompt = await engine.input_processor.tokenize(chat, None, call, limit)
        await response.json({"object": "response.input_tokens", "input_tokens": len(prompt.ids)})

    async def _get(self, _: bytes, response: ResponseWriter) -> None:
        if response.query_params.get("stream") == "true":
            raise invalid("stream", "is not supported for a stored response; leave it out")
        await response.json(self._store(response.call).read(response.path_params["id"], "id"))

    async def _delete(self, _: bytes, response: ResponseWriter) -> None:
        self._store(response.call).delete(id := response.path_params["id"], "id")
        await response.json({"id": id, "object": "response", "deleted": True})

    async def _input_items(self, _: bytes, response: ResponseWriter) -> None:
        chain = self._store(response.call).chain(response.path_params["id"], "id")
        page, has_more = _page(chain, response.query_params)
        allowance, size = response.call.allowance, sum(map(len, page))
        allowance.reserve(8 * size)

        def render() -> bytes:
            data: list[dict[str, Any]] = list(map(from_json, page))
            first, last = (data[0]["id"], data[-1]["id"]) if data else ("", "")
            ends = {"first_id": first, "last_id": last, "has_more": has_more}
            return to_json({"object": "list", "data": data} | ends)

        await response.json(await allowance.run(size // BYTES_PER_UNIT, render))


async def _stream(
    job: Job, renderer: ResponseRenderer, logprobs: bool, response: ResponseWriter
) -> None:
    """Sends all but the last event."""
    call, run = response.call, response.call.allowance.run
    await response.events(await run_request_work(call, renderer.start))
    response.stream, response.error_events = True, renderer.failure_events
    async for batch in job.batches():
        cost = sum([event.cost for event in batch])
        if logprobs:
            call.allowance.charge(_LOGPROB_COPIES * sum([e.rendered_bytes for e in batch]))
            if any(event.finish or event.parts for event in batch):  # It may close a message.
                cost += job.cost
        if events := await run(cost, functools.partial(renderer.add, batch)):
            await response.events(events)


def _page(chain: Sequence[StoredResponse], query: Mapping[str, str]) -> tuple[list[bytes], bool]:
    """One page of all that the last response had as input, and whether more follows."""
    limit, order = query.get("limit", str(_DEFAULT_PAGE)), query.get("order", "desc")
    if limit not in map(str, range(1, _MAX_PAGE + 1)):
        raise invalid("limit", f"must be from 1 to {_MAX_PAGE}, not {excerpt(limit)}")
    if order not in ("asc", "desc"):
        raise invalid("order", f'must be "asc" or "desc", not {excerpt(order)}')
    items: list[bytes] = []
    spans = {}  # by response: the positions of its items
    for response in chain:
        own = response.items[: response.num_inputs] if response is chain[-1] else response.items
        spans[response.id] = range(len(items), len(items) + len(own))
        items += own
    if after := query.get("after"):
        response_id, index = locate(after) or ("", 0)
        if index >= len(span := spans.get(response_id, range(0))):
            raise invalid("after", f"names {excerpt(after)}, which is not one of these items")
        items = items[span[index] + 1 :] if order == "asc" else items[: span[index]]
    if order == "desc":
        items.reverse()
    return items[: int(limit)], len(items) > int(limit)
