"""Between the scheduler's plans and the shards' messages."""

from collections.abc import Iterator

from shardline_proto import shard_pb2 as pb
from shardline_router.generation import Generation
from shardline_router.replicas.masks import guided
from shardline_router.request import LOWEST_LOGPROB, Token
from shardline_router.scheduling.residency import Place
from shardline_router.scheduling.scheduler import Chunk, Plan, Reading

_GREEDY_BELOW = 1e-5  # a temperature's inverse must stay finite


def encode(plan: Plan[Generation], vocab_size: int, places: dict[str, Place]) -> pb.Command:
    chunks = [n for c in plan.chunks for n in (c.seat, c.start, c.end - c.start, c.outputs)]
    admissions = [_admission(generation, vocab_size, places) for generation in plan.admitted]
    placements = [
        pb.Placement(adapter=id, slot=places[id].slot, offset=places[id].start)
        for id in plan.placed
    ]
    return pb.Command(
        step=pb.Step(
            placements=placements,
            admissions=admissions,
            blocks=plan.blocks,
            chunks=chunks,
            masked=bool(guided(plan)),
            drafts=_drafts(plan) if plan.drafted else (),
            readings=[_reading(reading, vocab_size) for reading in plan.readings],
        )
    )


def _drafts(plan: Plan[Generation]) -> list[pb.Draft]:
    by_model = {reading.chunk.seat for reading in plan.readings}
    return [
        pb.Draft(seat=chunk.seat, start=chunk.end - len(chunk.draft), tokens=chunk.draft)
        for chunk in plan.chunks
        if chunk.draft and chunk.seat not in by_model
    ]


def _reading(reading: Reading[Generation], vocab_size: int) -> pb.Reading:
    chunk, generation = reading.chunk, reading.chunk.sequence
    own = pb.Reading(
        lane=reading.lane,
        seat=chunk.seat,
        start=reading.start,
        tokens=generation.tokens[reading.start : reading.end],
        guesses=len(chunk.draft),
    )
    if not reading.start:
        own.admission.prompt_length = generation.prompt_length
        own.admission.sampling.CopyFrom(_sampling(generation, vocab_size))
    return own


def _admission(generation: Generation, vocab_size: int, places: dict[str, Place]) -> pb.Admission:
    request = generation.request
    return pb.Admission(
        seat=generation.seat or 0,
        tokens=generation.tokens,
        prompt_length=generation.prompt_length,
        terms=[
            pb.Term(slot=places[adapter.id].slot, weight=weight, first_layer=first, last_layer=last)
            for adapter, weight, first, last in generation.mix.terms
        ],
        frozen_at=generation.private_from,
        reports_scalings=request.scalings,
        traced=generation.timeline.traced,
        sampling=_sampling(generation, vocab_size),
    )


def _sampling(generation: Generation, vocab_size: int) -> pb.Sampling:
    request = generation.request
    return pb.Sampling(
        seed=generation.seed,
        temperature=request.temperature if request.temperature >= _GREEDY_BELOW else 0,
        top_k=request.top_k,
        top_p=max(request.top_p, 1e-30),
        min_p=request.min_p,
        typical_p=max(request.typical_p, 1e-30),
        repetition_penalty=max(request.repetition_penalty, 1e-30),
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        logit_bias=request.logit_bias,
        top_logprobs=min(request.top_logprobs, vocab_size),
        stop_ids=[id for id in generation.stop_ids if id < vocab_size],
        min_tokens=0 if generation.guide else request.min_tokens,  # its masks see to that
        relative_frequency=request.relative_frequency,
        processed_logprobs=request.processed_logprobs,
    )


def decode(
    plan: Plan[Generation], result: pb.StepResult, vocab_size: int
) -> Iterator[tuple[Chunk[Generation], list[Token]]]:
    """Also fills in the drafts that the draft model guessed."""
    guesses = iter(result.guesses)
    for reading in plan.readings:
        reading.chunk.draft = [next(guesses) for _ in reading.chunk.draft]
    ids, logprobs = list(result.tokens), list(result.logprobs)
    tops = [
        (id, max(p, LOWEST_LOGPROB))
        for id, p in zip(result.top_ids, result.top_logprobs, strict=True)
    ]
    at = top_at = scalings_at = 0
    if not (tops or result.scalings):  # as in most steps
        plain = [Token(id, max(p, LOWEST_LOGPROB)) for id, p in zip(ids, logprobs, strict=True)]
        for chunk in plan.chunks:
            yield chunk, plain[at : (at := at + chunk.outputs)]
        return
    for chunk in plan.chunks:
        count = min(chunk.sequence.request.top_logprobs, vocab_size)
        tokens, size = [], 0
        if chunk.sequence.request.scalings and (gated := chunk.sequence.mix.gated):
            size = len(gated.info.experts) * max(1, len(gated.info.modules))
        for _ in range(chunk.outputs):
            scalings = result.scalings[scalings_at : scalings_at + size] if size else ()
            logprob = max(logprobs[at], LOWEST_LOGPROB)
            tokens.append(Token(ids[at], logprob, tops[top_at : top_at + count], scalings))
            at, top_at, scalings_at = at + 1, top_at + count, scalings_at + size
        yield chunk, tokens
