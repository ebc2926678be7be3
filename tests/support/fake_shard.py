"""A shard without a model, which checks every cache entry that a step makes it read."""

from itertools import accumulate

from shardline_proto import shard_pb2 as pb

BLOCK = 4


def next_token(context):
    return hash(tuple(context)) % 3


def _rows(numbers, width):
    return list(zip(*[iter(numbers)] * width, strict=True))


def _percentile(values):
    return hash(tuple(values)) // 7 % 100


class FakeShard:
    """Follows shard.proto. A KV entry or a state is a hash of all that decides a real one: the
    group, the sequence's adapters, and every token and pixel up to its position.

    `model` gives the token after a context. The draft model agrees with it in the share
    `agreement` of positions.
    """

    def __init__(self, groups, sizes, model, agreement, adapters, tiles_see_ahead=False):
        self.groups, self.sizes, self.model, self.agreement = groups, sizes, model, agreement
        self.failing_drafts = 0  # the share of drafts that fill their whole chunk with NaNs
        self.tokens = {}  # by slot
        self._adapters, self._adapter_pool, self._adapter_at = adapters, {}, {}
        self._sequences, self._tables, self._draft_tokens = {}, {}, {}
        self._kv, self._states = {}, {}
        self._tiles_see_ahead = tiles_see_ahead
        self._encodings, self._pixels = (
            {},
            {},
        )  # by id: the tiles that it holds, and all it has seen

    def step(self, step):
        result = pb.StepResult()
        self._update(step)
        for fed in step.draft_inputs:
            result.draft_tokens.extend(self._run_draft_model(fed))
        drafting = {draft.slot for draft in step.drafts}
        drafting |= {fed.slot for fed in step.draft_inputs if fed.num_draft_tokens}

        chunks = {slot: (at, at + count, out) for slot, at, count, out in _rows(step.chunks, 4)}
        assert 4 * len(chunks) == len(step.chunks)
        assert sum(end - start for start, end, _ in chunks.values()) <= self.sizes.max_step_tokens
        self._embed_tiles(step, chunks)
        hashes = {slot: self._prefix_hashes(slot, end) for slot, (_, end, _) in chunks.items()}
        failed = {s for s in drafting if _percentile(self.tokens[s]) < 100 * self.failing_drafts}
        self._attend(chunks, hashes, failed)
        self._recur(step, chunks, hashes, failed)
        for slot, (_, end, num_outputs) in chunks.items():
            self._sample(slot, range(end + 1 - num_outputs, end + 1), slot in failed, result)
        return result

    def _update(self, step):
        for placement in step.placements:
            self._adapter_at[placement.adapter_index] = placement.adapter, placement.offset
            for offset in range(self._adapters[placement.adapter].num_values):
                assert placement.offset + offset < self.sizes.adapter_values
                self._adapter_pool[placement.offset + offset] = placement.adapter
        for sequence in step.new_sequences:
            assert sequence.slot < self.sizes.slots
            self._sequences[sequence.slot] = sequence, self._adapters_of(sequence)
            self.tokens[sequence.slot] = list(sequence.tokens)
        for slot, group, index, block in _rows(step.block_updates, 4):
            assert block < self.sizes.blocks and self._uses(slot, group)
            self._tables[slot, group, index] = block
        for draft in step.drafts:
            self.tokens[draft.slot][draft.start :] = draft.tokens

    def _embed_tiles(self, step, chunks):
        """A tile has a token for each of its pixels."""
        for id in step.dropped_tiles:
            del self._encodings[id]
        for tile in step.new_tiles:
            assert tile.id not in self._encodings, "a tile was encoded twice"
            self._encodings[tile.id] = tile.width * tile.height
            self._pixels[tile.id] = int.from_bytes(tile.rgb)
        assert sum(self._encodings.values()) <= self.sizes.image_cache_tokens
        read = set()
        for slot, (start, end, _) in chunks.items():
            for span in self._sequences[slot][0].tiles:
                span_end = span.start + span.rows * span.columns
                if span.start < end and start < span_end:
                    assert self._encodings[span.tile] == span_end - span.start
                    whole = start <= span.start and span_end <= end
                    assert whole or not self._tiles_see_ahead, "a tile was split"
                    read.add(span.tile)
        assert read >= {tile.id for tile in step.new_tiles}, "a tile was encoded for nothing"

    def _adapters_of(self, sequence):
        found = []
        for weight in sequence.adapters:
            id, offset = self._adapter_at[weight.adapter_index]
            values = range(offset, offset + self._adapters[id].num_values)
            assert all(self._adapter_pool[at] == id for at in values), "it was overwritten"
            found.append((id, weight.weight))
        return tuple(found)

    def _uses(self, slot, group):
        has_xlora = any(self._adapters[id].info.experts for id, _ in self._sequences[slot][1])
        return has_xlora or not self.groups[group].scaling_pass

    def _prefix_hashes(self, slot, end):
        """Entry n stands for the first n tokens."""
        sequence, adapters = self._sequences[slot]
        assert self._adapters_of(sequence) == adapters and end <= len(self.tokens[slot])
        frozen_at = sequence.scalings_frozen_at
        # Past the position whose scalings are reused, the cache depends on that position too.
        inputs = [(id, frozen_at * (p > frozen_at)) for p, id in enumerate(self.tokens[slot][:end])]
        for span in sequence.tiles:
            for p in range(span.start, min(end, span.start + span.rows * span.columns)):
                inputs[p] += self._pixels[span.tile], p - span.start
        salt = [(int(id), weight) for id, weight in adapters]
        return list(accumulate(inputs, lambda *pair: hash(pair), initial=hash(tuple(salt))))

    def _attend(self, chunks, hashes, failed):
        def entries(slot, group, start, end):
            for p in range(start, end):
                yield (self._tables[slot, group, p // BLOCK], p % BLOCK), hashes[slot][p + 1]

        # Groups take turns, as their layers do. Each stores all entries before it reads any.
        for group, declared in enumerate(self.groups):
            if declared.kind == pb.CacheGroup.RECURRENT:
                continue
            users = [(slot, *chunks[slot][:2]) for slot in chunks if self._uses(slot, group)]
            for slot, start, end in users:
                self._kv.update((at, (group, v)) for at, v in entries(slot, group, start, end))
            spoiled = {
                at: slot
                for slot, start, end in users
                if slot in failed
                for at, _ in entries(slot, group, start, end)
            }
            for slot, start, end in users:
                first = max(0, start + 1 - declared.window) if declared.window else 0
                for at, value in entries(slot, group, first, end):
                    assert self._kv[at] == (group, value), "a wrong KV entry was read"
                    assert spoiled.get(at, slot) == slot, "another sequence's NaNs were read"
            self._kv.update(dict.fromkeys(spoiled))

    def _recur(self, step, chunks, hashes, failed):
        reads, writes = _rows(step.state_reads, 3), _rows(step.state_writes, 4)
        assert sorted((slot, group) for slot, group, _ in reads) == [
            (slot, group)
            for slot in sorted(chunks)
            for group, declared in enumerate(self.groups)
            if declared.kind == pb.CacheGroup.RECURRENT
            and chunks[slot][0]
            and self._uses(slot, group)
        ]
        writers = {block: (slot, group) for slot, group, _, block in writes}
        assert len(writers) == len(writes), "a state block was written twice"
        for slot, group, block in reads:
            assert writers.get(block, (slot, group)) == (slot, group), "another chunk writes it"
            assert self._states[block] == (group, hashes[slot][chunks[slot][0]]), "a wrong state"
        for slot, group, num_tokens, block in writes:
            start, end, _ = chunks[slot]
            assert start < num_tokens <= end and block < self.sizes.state_blocks
            assert self._uses(slot, group)
            self._states[block] = None if slot in failed else (group, hashes[slot][num_tokens])

    def _run_draft_model(self, fed):
        context = self._draft_tokens.get(fed.draft_slot, [])[: fed.start] + list(fed.tokens)
        end = len(context)
        assert fed.tokens and context == self.tokens[fed.slot][: fed.start + len(fed.tokens)]
        for _ in range(fed.num_draft_tokens):
            disagrees = _percentile([*context, -5]) >= 100 * self.agreement
            context.append(self.model(context) + disagrees)
        if fed.num_draft_tokens:
            self.tokens[fed.slot][end:] = context[end:]
        # It samples its last draft token, but does not compute it.
        self._draft_tokens[fed.draft_slot] = context[:-1] if fed.num_draft_tokens else context
        return context[end:]

    def _sample(self, slot, positions, failed, result):
        tokens, sequence = self.tokens[slot], self._sequences[slot][0]
        outputs = [
            tokens[p] if p < sequence.prompt_length else self.model(tokens[:p]) for p in positions
        ]
        tokens[positions.start : positions.stop] = outputs
        result.tokens.extend([-1] * len(outputs) if failed else outputs)
        result.logprobs.extend([0] * len(outputs))
