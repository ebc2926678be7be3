"""Translates scheduled steps to the shards' messages, and their results back."""

from collections.abc import Collection, Iterable, Iterator

from shardline_proto import offload_pb2
from shardline_proto import shard_pb2 as pb
from shardline_router.adapters.adapter_set import scalings_frozen_at
from shardline_router.core.reply import LOWEST_LOGPROB, Token
from shardline_router.core.tiles import Tile
from shardline_router.kv_cache.offload import Key
from shardline_router.replicas.owner import SequenceOwner
from shardline_router.scheduling.residency import Placement
from shardline_router.scheduling.step import Chunk, DraftInput, ScheduledStep, Transfers

_MIN_TEMPERATURE = 1e-5  # a lower one means greedy, so that its inverse stays finite
_TINY = 1e-30  # a positive setting must not round to 0 in a 32-bit float


def encode(step: ScheduledStep, vocab_size: int, placements: dict[str, Placement]) -> pb.Command:
    """Call it before the next step is scheduled, as it reads the sequences' present state."""
    updates = step.cache_updates
    return pb.Command(
        step=pb.Step(
            placements=[_placement(id, placements[id]) for id in step.placed_adapters],
            new_sequences=[
                _new_sequence(sequence.owner, vocab_size, placements)
                for sequence in step.new_sequences
            ],
            block_updates=updates.block_updates,
            state_reads=updates.state_reads,
            state_writes=updates.state_writes,
            chunks=[
                n for c in step.chunks for n in (c.slot, c.start, c.end - c.start, c.num_outputs)
            ],
            masked=bool(step.masked_chunks),
            drafts=_ngram_drafts(step) if step.num_draft_tokens else (),
            draft_inputs=[_draft_input(fed, vocab_size) for fed in step.draft_inputs],
            dropped_tiles=step.dropped_tiles or None,
            new_tiles=list(map(_tile, step.new_tiles)) if step.new_tiles else None,
            transfers=encode_transfers(step.transfers) if step.transfers else None,
        )
    )


def encode_transfers(transfers: Transfers) -> offload_pb2.Transfers:
    return offload_pb2.Transfers(
        saves=block_list(transfers.saves, transfers.saves.values()),
        restores=[
            offload_pb2.Restore(id=id, blocks=block_list(blocks, blocks.values()))
            for id, blocks in transfers.restores.items()
        ],
        cancels=transfers.cancels,
    )


def block_list(keys: Collection[Key], blocks: Iterable[int] = ()) -> offload_pb2.BlockList:
    return offload_pb2.BlockList(
        groups=[group for group, _ in keys],
        hashes=b"".join([block_hash for _, block_hash in keys]),
        blocks=blocks,
    )


def _tile(tile: Tile) -> pb.Tile:
    return pb.Tile(id=tile.id, width=tile.width, height=tile.height, rgb=tile.rgb)


def _placement(id: str, placement: Placement) -> pb.AdapterPlacement:
    index, offset, _ = placement
    return pb.AdapterPlacement(adapter=id, adapter_index=index, offset=offset)


def _ngram_drafts(step: ScheduledStep) -> list[pb.Draft]:
    from_draft_model = {fed.chunk.slot for fed in step.draft_inputs}
    return [
        pb.Draft(slot=chunk.slot, start=chunk.end - len(chunk.draft), tokens=chunk.draft)
        for chunk in step.chunks
        if chunk.draft and chunk.slot not in from_draft_model
    ]


def _draft_input(fed: DraftInput, vocab_size: int) -> pb.DraftInput:
    sequence = fed.chunk.sequence
    message = pb.DraftInput(
        draft_slot=fed.draft_slot,
        slot=fed.chunk.slot,
        start=fed.start,
        tokens=sequence.tokens[fed.start : fed.end],
        num_draft_tokens=len(fed.chunk.draft),
    )
    if not fed.start:
        message.new_sequence.prompt_length = sequence.prompt_length
        message.new_sequence.sampling.CopyFrom(_sampling(sequence.owner, vocab_size))
    return message


def _new_sequence(
    owner: SequenceOwner, vocab_size: int, placements: dict[str, Placement]
) -> pb.NewSequence:
    sequence, request = owner.sequence, owner.request
    return pb.NewSequence(
        slot=sequence.slot or 0,
        tokens=sequence.tokens,
        prompt_length=sequence.prompt_length,
        adapters=[
            pb.AdapterWeight(
                adapter_index=placements[adapter.id].adapter_index,
                weight=weight,
                first_layer=first_layer,
                last_layer=last_layer,
            )
            for adapter, weight, first_layer, last_layer in owner.adapter_set.weights
        ],
        scalings_frozen_at=scalings_frozen_at(request, sequence.prompt_length),
        reports_scalings=request.scalings,
        traced=owner.traced,
        tiles=[
            pb.TileSpan(tile=tile.id, start=start, rows=tile.rows, columns=tile.columns)
            for start, _, tile in sequence.cache.tiles
        ],
        sampling=_sampling(owner, vocab_size),
    )


def _sampling(owner: SequenceOwner, vocab_size: int) -> pb.Sampling:
    request = owner.request
    return pb.Sampling(
        seed=owner.seed,
        temperature=request.temperature if request.temperature >= _MIN_TEMPERATURE else 0,
        top_k=request.top_k,
        top_p=max(request.top_p, _TINY),
        min_p=request.min_p,
        typical_p=max(request.typical_p, _TINY),
        repetition_penalty=max(request.repetition_penalty, _TINY),
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        logit_bias=request.logit_bias,
        top_logprobs=min(request.top_logprobs, vocab_size),
        stop_ids=[id for id in owner.stop_ids if id < vocab_size],
        # A grammar's masks enforce min_tokens, as only they know when nothing else may follow.
        min_tokens=0 if owner.sequence.has_grammar else request.min_tokens,
        relative_frequency=request.relative_frequency,
        processed_logprobs=request.processed_logprobs,
    )


def decode(
    step: ScheduledStep, result: pb.StepResult, vocab_size: int
) -> Iterator[tuple[Chunk, list[Token]]]:
    """Yields each chunk with its outputs. It first fills in the draft model's drafts."""
    draft_tokens = iter(result.draft_tokens)
    for fed in step.draft_inputs:
        fed.chunk.draft = [next(draft_tokens) for _ in fed.chunk.draft]
    ids, logprobs = list(result.tokens), list(result.logprobs)
    tops = [
        (id, max(p, LOWEST_LOGPROB))
        for id, p in zip(result.top_ids, result.top_logprobs, strict=True)
    ]
    at = top_at = scalings_at = 0
    if not (tops or result.scalings):  # the fast path, which most steps take
        plain = [Token(id, max(p, LOWEST_LOGPROB)) for id, p in zip(ids, logprobs, strict=True)]
        for chunk in step.chunks:
            yield chunk, plain[at : (at := at + chunk.num_outputs)]
        return
    for chunk in step.chunks:
        owner: SequenceOwner = chunk.sequence.owner
        num_top, num_scalings = min(owner.request.top_logprobs, vocab_size), 0
        if owner.request.scalings and (xlora := owner.adapter_set.xlora):
            num_scalings = len(xlora.info.experts) * max(1, len(xlora.info.modules))
        tokens = []
        for _ in range(chunk.num_outputs):
            scalings_end = scalings_at + num_scalings
            scalings = result.scalings[scalings_at:scalings_end] if num_scalings else ()
            logprob = max(logprobs[at], LOWEST_LOGPROB)
            tokens.append(Token(ids[at], logprob, tops[top_at : top_at + num_top], scalings))
            at, top_at, scalings_at = at + 1, top_at + num_top, scalings_end
        yield chunk, tokens
