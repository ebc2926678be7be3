"""Turns `Event`s into gRPC messages."""

import functools
from collections.abc import Iterable, Sequence

from shardline_proto import generation_pb2 as pb
from shardline_router.adapters.adapter import Adapter
from shardline_router.core.reply import Event, Finish, Part, Token, merge_parts, text_of
from shardline_router.generation.job import Job
from shardline_router.text.detokenizer import Detokenizer
from shardline_router.text.tokenizer import Tokenizer

_REASONS = {
    Finish.LENGTH: pb.FINISH_REASON_LENGTH,
    Finish.EOS: pb.FINISH_REASON_EOS,
    Finish.STOP: pb.FINISH_REASON_STOP,
    Finish.TOOL_CALLS: pb.FINISH_REASON_TOOL_CALLS,
}
_MAX_COALESCED_BYTES = 64 << 10  # far below the 4 MiB that a gRPC client accepts by default
_FIELD_HEADER_BYTES = 4  # the tag and the length of an entry of `following`
_CACHED_TOKENS = 1 << 14


class StreamTotals:
    """Gives a stream's last message the usage of the whole call."""

    def __init__(self, job: Job, best_of: int) -> None:
        self._job, self._best_of = job, best_of
        self._num_choices = len(job.requests) - job.num_finished_earlier
        # Each choice's place among those that have finished. An event may be rendered twice.
        self._places: dict[int, int] = {}

    def add_if_last(self, response: pb.GenerateStreamResponse, finished_choice: int) -> None:
        place = self._places.setdefault(finished_choice, len(self._places) + 1)
        if place == self._num_choices:
            response.total_usage.CopyFrom(_total_usage(self._job, self._best_of))


class GrpcRenderer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._serialized_token = functools.lru_cache(_CACHED_TOKENS)(self._serialize_token)

    def response(self, job: Job, replies: list[Sequence[Event]], best_of: int) -> bytes:
        """Serializes a `GenerateResponse`.

        Concatenated protobuf messages merge, so only one choice at a time has to exist as objects.
        """
        parts: list[bytes] = []
        for events in replies:
            choice = self._choice(job, events)
            message = pb.GenerateResponse(other_choices=[choice]) if parts else choice
            parts.append(message.SerializeToString())
        parts.append(
            pb.GenerateResponse(total_usage=_total_usage(job, best_of)).SerializeToString()
        )
        return b"".join(parts)

    def _choice(self, job: Job, events: Sequence[Event]) -> pb.GenerateResponse:
        choice, finish = events[-1].choice, events[-1].finish
        assert finish
        parts = merge_parts(events)
        return pb.GenerateResponse(
            text="".join(event.text for event in events),
            tokens=(self._token(event.token) for event in events if event.token),
            prompt_tokens=map(self._token, events[0].prompt),
            finish_reason=_REASONS[finish],
            usage=_usage(job, choice),
            seed=job.seed(choice),
            reasoning=text_of(parts, "reasoning"),
            tool_calls=_calls(parts),
            parts=map(_part, parts),
            stop_string=events[-1].stop_string or "",
        )

    def stream_responses(
        self, job: Job, events: list[Event], coalesce: bool, totals: StreamTotals | None = None
    ) -> list[bytes]:
        """Serializes a message for each event, or with `coalesce` as few messages as hold them."""
        if not coalesce:
            return [self._stream_message(job, [event], totals) for event in events]
        # They nearly always fit in one, so it is cheaper to try that than to measure each event.
        if len(message := self._stream_message(job, events, totals)) < _MAX_COALESCED_BYTES:
            return [message]
        groups: list[list[Event]] = []
        bytes_left = 0  # in the last group's message
        for event in events:
            size = len(self._stream_message(job, [event], totals)) + _FIELD_HEADER_BYTES
            if size >= bytes_left:
                groups.append([])
                bytes_left = _MAX_COALESCED_BYTES
            groups[-1].append(event)
            bytes_left -= size
        return [self._stream_message(job, group, totals) for group in groups]

    def _stream_message(self, job: Job, events: list[Event], totals: StreamTotals | None) -> bytes:
        self._fill_stream_response(response := pb.GenerateStreamResponse(), job, events[0], totals)
        if len(events) > 1:
            add = response.following.add
            for event in events[1:]:
                self._fill_stream_response(add(), job, event, totals)
        return response.SerializeToString()

    def _fill_stream_response(
        self,
        response: pb.GenerateStreamResponse,
        job: Job,
        event: Event,
        totals: StreamTotals | None,
    ) -> None:
        """Sets the fields in place, which is three times as fast as protobuf's constructors."""
        response.text = event.text
        if event.token:
            self._fill_token(response.token, event.token)
        if event.choice:
            response.choice = event.choice
        if event.is_first:
            received = response.received
            received.choice, received.seed = event.choice, job.seed(event.choice)
            received.fingerprint = job.fingerprint(event.choice)
            received.cached_tokens = job.usage(event.choice).cached_tokens
        if event.prompt or event.parts:
            response.reasoning = text_of(event.parts, "reasoning")
            response.prompt_tokens.extend(map(self._token, event.prompt))
            response.tool_calls.extend(_calls(event.parts))
            response.parts.extend(map(_part, event.parts))
        if event.finish:
            response.finish_reason = _REASONS[event.finish]
            response.usage.CopyFrom(_usage(job, event.choice))
            response.seed = job.seed(event.choice)
            response.stop_string = event.stop_string or ""
            if totals:
                totals.add_if_last(response, event.choice)

    def tokenize_response(self, ids: list[int], text: str | None) -> bytes:
        if text is None:
            text = "".join(map(Detokenizer(self._tokenizer, (), skip_special=False).push, ids))
        tokens = (self._token(Token(id)) for id in ids)
        return pb.TokenizeResponse(tokens=tokens, text=text).SerializeToString()

    def _token(self, token: Token) -> pb.Token:
        self._fill_token(message := pb.Token(), token)
        return message

    def _fill_token(self, message: pb.Token, token: Token) -> None:
        message.MergeFromString(self._serialized_token(token.id))
        if token.logprob is not None:
            message.logprob = token.logprob
        for entry in token.top:
            self._fill_token(message.top.add(), Token(*entry))
        if token.scalings:
            message.scalings.extend(token.scalings)

    def _serialize_token(self, id: int) -> bytes:
        """The fields that depend only on the id. Parsing them is quicker than setting each."""
        tokenizer = self._tokenizer
        text, utf8 = tokenizer.display(id), tokenizer.token_bytes(id)
        special = id in tokenizer.special_ids
        return pb.Token(id=id, text=text, utf8=utf8, special=special).SerializeToString()


def adapter_message(adapter: Adapter) -> pb.Adapter:
    info = adapter.info
    return pb.Adapter(name=adapter.name, kind=info.kind, experts=info.experts, modules=info.modules)


def _part(part: Part) -> pb.Part:
    if part.kind == "tool_call":
        return pb.Part(tool_call=_call(part))
    return pb.Part(text=part.text) if part.kind == "text" else pb.Part(reasoning=part.text)


def _calls(parts: Iterable[Part]) -> list[pb.ToolCall]:
    return [_call(part) for part in parts if part.kind == "tool_call"]


def _call(part: Part) -> pb.ToolCall:
    return pb.ToolCall(
        id=part.id or "", name=part.name or "", arguments_json=part.text, index=part.number
    )


def _usage(job: Job, choice: int) -> pb.Usage:
    return pb.Usage(**job.usage(choice)._asdict())


def _total_usage(job: Job, best_of: int) -> pb.Usage:
    usages = [job.usage(choice) for choice in range(len(job.requests))]
    firsts = usages[::best_of]  # A prompt counts once, however many choices it has.
    return pb.Usage(
        prompt_tokens=sum(usage.prompt_tokens for usage in firsts),
        cached_tokens=sum(usage.cached_tokens for usage in firsts),
        completion_tokens=sum(usage.completion_tokens for usage in usages),
        reasoning_tokens=sum(usage.reasoning_tokens for usage in usages),
    )
