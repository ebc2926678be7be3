"""Rearranges the messages that the server returns."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from shardline_proto import generation_pb2 as pb


def choices(reply: pb.GenerateResponse) -> list[pb.GenerateResponse]:
    """Lists a reply's choices: the first input's `n`, then the second's, and so on."""
    first = pb.GenerateResponse()
    first.CopyFrom(reply)
    first.ClearField("other_choices")
    return [first, *reply.other_choices]


def collect(messages: Iterable[pb.GenerateStreamResponse]) -> pb.GenerateResponse:
    """Joins the messages of `stream` into the reply that `generate` would have returned."""
    by_choice: defaultdict[int, list[pb.GenerateStreamResponse]] = defaultdict(list)
    total_usage = None
    for message in messages:
        by_choice[message.choice].append(message)
        if message.HasField("total_usage"):
            total_usage = message.total_usage
    reply, *others = [_choice(by_choice[i]) for i in range(max(by_choice, default=0) + 1)]
    reply.MergeFrom(pb.GenerateResponse(other_choices=others, total_usage=total_usage))
    return reply


def split(message: pb.GenerateStreamResponse) -> list[pb.GenerateStreamResponse]:
    """Returns the messages that were coalesced into this one."""
    if not message.following:
        return [message]
    following = list(message.following)
    message.ClearField("following")
    return [message, *following]


def _choice(messages: list[pb.GenerateStreamResponse]) -> pb.GenerateResponse:
    last = messages[-1] if messages else pb.GenerateStreamResponse()
    parts = _merge(itertools.chain.from_iterable(map(_deltas, messages)))
    return pb.GenerateResponse(
        text="".join(message.text for message in messages),
        reasoning="".join(message.reasoning for message in messages),
        tool_calls=[part.tool_call for part in parts if part.HasField("tool_call")],
        parts=parts,
        tokens=[message.token for message in messages if message.HasField("token")],
        prompt_tokens=[token for message in messages for token in message.prompt_tokens],
        finish_reason=last.finish_reason,
        stop_string=last.stop_string,
        usage=last.usage if last.HasField("usage") else None,
        seed=last.seed,
    )


def _deltas(message: pb.GenerateStreamResponse) -> Iterable[pb.Part]:
    if message.parts:
        return message.parts
    # Plain text has no `parts`, and nothing from an older server has.
    return [
        *([pb.Part(reasoning=message.reasoning)] if message.reasoning else []),
        *([pb.Part(text=message.text)] if message.text else []),
        *(pb.Part(tool_call=call) for call in message.tool_calls),
    ]


def _merge(deltas: Iterable[pb.Part]) -> list[pb.Part]:
    groups: list[list[pb.Part]] = []
    for delta in deltas:
        same_kind = groups and groups[-1][0].WhichOneof("kind") == delta.WhichOneof("kind")
        if not same_kind or delta.tool_call.id:
            groups.append([])
        groups[-1].append(delta)
    return list(map(_join, groups))


def _join(deltas: list[pb.Part]) -> pb.Part:
    part = pb.Part()
    part.CopyFrom(deltas[0])
    match part.WhichOneof("kind"):
        case "text":
            part.text = "".join(delta.text for delta in deltas)
        case "reasoning":
            part.reasoning = "".join(delta.reasoning for delta in deltas)
        case "tool_call":
            part.tool_call.arguments_json = "".join(d.tool_call.arguments_json for d in deltas)
    return part
