"""One sequence through a runner, in the router's place."""

from pathlib import Path

from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.store import Store
from shardline_shard.ops.sampling import GREEDY


class Direct:
    """An adapter is a path, or (path, weight, first layer, last layer)."""

    def __init__(self, model, length=1024, adapters=(), scalings_frozen_at=None):
        self._each, self._tables = length // 16, len(model.layout.windows) * (2 if adapters else 1)
        self.store, self._terms, self._placements, room = Store(model), [], [], 32
        for adapter_index, use in enumerate(adapters):
            path, *rest = use if isinstance(use, tuple) else (use,)
            weight, first, last = *rest, *(1, 0, 999)[len(rest) :]
            self._terms.append(
                pb.AdapterWeight(
                    adapter_index=adapter_index, weight=weight, first_layer=first, last_layer=last
                )
            )
            self._placements.append(
                pb.AdapterPlacement(
                    adapter=str(adapter_index), adapter_index=adapter_index, offset=room
                )
            )
            room += self.store.receive(_chunks(str(adapter_index), Path(path))).num_values
        self.store = self.store if adapters else None
        self._frozen_at = length if scalings_frozen_at is None else scalings_frozen_at
        self.sizes = pb.Allocate(
            blocks=self._each * self._tables, slots=1, max_sequence_tokens=length,
            max_step_tokens=256, vocab_size=model.decoder.spec.vocab_size,
            adapter_values=room, max_adapters=4,
        )  # fmt: skip

    def generate(self, step, prompt, count, chunk=256):
        """The prompt's scores, then `count` greedy tokens and their logprobs."""
        size, blocks = len(prompt), self.sizes.blocks
        new_sequence = pb.NewSequence(
            tokens=prompt,
            prompt_length=size,
            sampling=GREEDY,
            adapters=self._terms,
            scalings_frozen_at=self._frozen_at,
        )
        opening = {
            "placements": self._placements,
            "new_sequences": [new_sequence],
            "blocks": [n for b in range(blocks) for n in (*divmod(b, self._each), blocks - 1 - b)],
        }
        chunks = [(start, min(chunk, size - start)) for start in range(0, size, chunk)]
        tokens, logprobs = [], []
        for start, length in chunks + [(size + i, 1) for i in range(count - 1)]:
            result = step(pb.Step(chunks=[0, start, length, length], **({} if start else opening)))
            tokens += result.tokens
            logprobs += result.logprobs
        return logprobs[: size - 1], tokens[size - 1 :], logprobs[size - 1 :]


def _chunks(id, path):
    for file in [path] if path.is_file() else path.rglob("*.*"):
        name = file.name if file == path else str(file.relative_to(path))
        yield pb.AdapterChunk(adapter=id, file=name, data=file.read_bytes())
