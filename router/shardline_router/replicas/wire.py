"""Between the scheduler's plans and the shards' messages."""

from collections.abc import Iterator

from shardline_proto import shard_pb2 as pb
from shardline_router.core.request import LOWEST_LOGPROB, Token
from shardline_router.generation.generation import Generation
from shardline_router.replicas.masks import guided
from shardline_router.scheduling.residency import Place
from shardline_router.scheduling.scheduler import Chunk, DraftInput, ScheduledStep

_GREEDY_BELOW = 1e-5  # a temperature's inverse must stay finite


def encode(
    plan: ScheduledStep[Generation], vocab_size: int, places: dict[str, Place]
) -> pb.Command:
    chunks = [n for c in plan.chunks for n in (c.slot, c.start, c.end - c.start, c.outputs)]
    new_sequences = [_admission(generation, vocab_size, places) for generation in plan.admitted]
    placements = [
        pb.AdapterPlacement(
            adapter=id, adapter_index=places[id].adapter_index, offset=places[id].start
        )
        for id in plan.placed
    ]
    return pb.Command(
        step=pb.Step(
            placements=placements,
            new_sequences=new_sequences,
            blocks=plan.blocks,
            chunks=chunks,
            masked=bool(guided(plan)),
            drafts=_drafts(plan) if plan.drafted else (),
            draft_inputs=[_reading(reading, vocab_size) for reading in plan.draft_inputs],
        )
    )


def _drafts(plan: ScheduledStep[Generation]) -> list[pb.Draft]:
    by_model = {reading.chunk.slot for reading in plan.draft_inputs}
    return [
        pb.Draft(slot=chunk.slot, start=chunk.end - len(chunk.draft), tokens=chunk.draft)
        for chunk in plan.chunks
        if chunk.draft and chunk.slot not in by_model
    ]


def _reading(reading: DraftInput[Generation], vocab_size: int) -> pb.DraftInput:
    chunk, generation = reading.chunk, reading.chunk.sequence
    own = pb.DraftInput(
        draft_slot=reading.draft_slot,
        slot=chunk.slot,
        start=reading.start,
        tokens=generation.tokens[reading.start : reading.end],
        num_draft_tokens=len(chunk.draft),
    )
    if not reading.start:
        own.new_sequence.prompt_length = generation.prompt_length
        own.new_sequence.sampling.CopyFrom(_sampling(generation, vocab_size))
    return own


def _admission(generation: Generation, vocab_size: int, places: dict[str, Place]) -> pb.NewSequence:
    request = generation.request
    return pb.NewSequence(
        slot=generation.slot or 0,
        tokens=generation.tokens,
        prompt_length=generation.prompt_length,
        adapters=[
            pb.AdapterWeight(
                adapter_index=places[adapter.id].adapter_index,
                weight=weight,
                first_layer=first,
                last_layer=last,
            )
            for adapter, weight, first, last in generation.adapter_set.terms
        ],
        scalings_frozen_at=generation.private_from,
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
        min_tokens=0 if generation.matcher else request.min_tokens,  # its masks see to that
        relative_frequency=request.relative_frequency,
        processed_logprobs=request.processed_logprobs,
    )


def decode(
    plan: ScheduledStep[Generation], result: pb.StepResult, vocab_size: int
) -> Iterator[tuple[Chunk[Generation], list[Token]]]:
    """Also fills in the drafts that the draft model guessed."""
    guesses = iter(result.draft_tokens)
    for reading in plan.draft_inputs:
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
        if chunk.sequence.request.scalings and (gated := chunk.sequence.adapter_set.gated):
            size = len(gated.info.experts) * max(1, len(gated.info.modules))
        for _ in range(chunk.outputs):
            scalings = result.scalings[scalings_at : scalings_at + size] if size else ()
            logprob = max(logprobs[at], LOWEST_LOGPROB)
            tokens.append(Token(ids[at], logprob, tops[top_at : top_at + count], scalings))
            at, top_at, scalings_at = at + 1, top_at + count, scalings_at + size
        yield chunk, tokens
