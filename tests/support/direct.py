"""Drives a runner with one sequence, in the router's place."""

from pathlib import Path

from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.store import AdapterStore
from shardline_shard.ops.sampling import GREEDY


class Direct:
    """An adapter is a path, or (path, weight, first layer, last layer)."""

    def __init__(self, model, length=1024, adapters=(), scalings_frozen_at=None):
        self.store, self._adapters, self._placements, offset = AdapterStore(model), [], [], 32
        for index, use in enumerate(adapters):
            path, *rest = use if isinstance(use, tuple) else (use,)
            weight, first, last = *rest, *(1, 0, 999)[len(rest) :]
            self._adapters.append(
                pb.AdapterWeight(
                    adapter_index=index, weight=weight, first_layer=first, last_layer=last
                )
            )
            self._placements.append(
                pb.AdapterPlacement(adapter=str(index), adapter_index=index, offset=offset)
            )
            offset += self.store.receive(_chunks(str(index), Path(path))).num_values
        self.store = self.store if adapters else None
        self._scalings_frozen_at = length if scalings_frozen_at is None else scalings_frozen_at
        self._table_entries, self._state_groups = [], []
        for group, spec in enumerate(model.layout.groups()):
            if spec.kind == pb.CacheGroup.RECURRENT:
                self._state_groups.append(group)
            elif adapters or not spec.scaling_pass:
                self._table_entries += [(0, group, index) for index in range(length // 16)]
        self.config = pb.Allocate(
            blocks=len(self._table_entries), state_blocks=len(self._state_groups), slots=1,
            max_sequence_tokens=length, max_step_tokens=min(256, length),
            vocab_size=model.decoder.spec.vocab_size, adapter_values=offset, max_adapters=4,
        )  # fmt: skip

    def generate(self, run_step, prompt, count, chunk=256):
        """The prompt's scores, then `count` greedy tokens and their logprobs."""
        size = len(prompt)
        sequence = pb.NewSequence(
            tokens=prompt,
            prompt_length=size,
            sampling=GREEDY,
            adapters=self._adapters,
            scalings_frozen_at=self._scalings_frozen_at,
        )
        step = pb.Step(placements=self._placements, new_sequences=[sequence])
        # Backwards, so that a kernel which ignored the block table would fail.
        for block, entry in enumerate(reversed(self._table_entries)):
            step.block_updates.extend((*entry, block))
        chunks = [(start, min(chunk, size - start)) for start in range(0, size, chunk)]
        tokens, logprobs = [], []
        for start, length in chunks + [(size + i, 1) for i in range(count - 1)]:
            step.chunks.extend((0, start, length, length))
            for block, group in enumerate(self._state_groups):
                step.state_reads.extend((0, group, block) if start else ())
                step.state_writes.extend((0, group, start + length, block))
            result, step = run_step(step), pb.Step()
            tokens += result.tokens
            logprobs += result.logprobs
        return logprobs[: size - 1], tokens[size - 1 :], logprobs[size - 1 :]


def _chunks(id, path):
    for file in [path] if path.is_file() else path.rglob("*.*"):
        name = file.name if file == path else str(file.relative_to(path))
        yield pb.AdapterChunk(adapter=id, file=name, data=file.read_bytes())
