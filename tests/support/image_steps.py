"""Drives runners with chats that have images, in the router's place."""

import itertools
import json
import math
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from shardline_proto import shard_pb2 as pb
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.distributed.shared import SharedMemoryGroup
from shardline_shard.ops.sampling import GREEDY
from shardline_shard.runner import device
from support import oracle, vision

WIDE, TALL = vision.picture(60, 24, 1), vision.picture(24, 40, 2)
ONE_IMAGE = [{"role": "user", "content": ["Look at this picture: ", WIDE, "What is it?"]}]
TWO_IMAGES = [{"role": "user", "content": [TALL, "or", WIDE, "Which?"]}]
NO_IMAGE = [{"role": "user", "content": "Only some words."}]


class Sequence:
    """A chat as a shard gets it, and the outputs that it has had so far."""

    def __init__(self, folder, chat):
        self.folder, self.chat = folder, chat
        self.prompt = vision.inputs(folder, chat)["input_ids"][0].tolist()
        self.tokens, self.logprobs, self.computed = [], [], 0
        self.tiles, self.spans = {}, []
        config = json.loads((folder / "config.json").read_text())
        placeholder = config.get("image_token_id") or config["image_token_index"]
        images = [x for m in chat for x in m["content"] if not isinstance(x, str)]
        end = 0
        for pixels in (tile for image in images for tile in vision.tiles(folder, image)):
            height, width, _ = pixels.shape
            id = zlib.crc32(rgb := pixels.numpy().tobytes())
            self.tiles[id] = pb.Tile(id=id, width=width, height=height, rgb=rgb)
            start = self.prompt.index(placeholder, end)
            count = len(list(itertools.takewhile(placeholder.__eq__, self.prompt[start:])))
            rows, end = round(math.sqrt(count * height / width)), start + count
            self.spans.append(pb.TileSpan(tile=id, start=start, rows=rows, columns=count // rows))

    def inside_tile(self, position):
        return any(s.start < position < s.start + s.rows * s.columns for s in self.spans)

    @property
    def result(self):
        """As `oracle.check` takes it."""
        cut = len(self.prompt) - 1
        return self.logprobs[:cut], self.tokens[cut:], self.logprobs[cut:]

    def check(self, tolerance, result=None):
        scores, reply, logprobs = result or self.result
        truth = vision.logprobs(self.folder, self.chat, reply)[1]
        is_moe = "moe" in self.folder.name and tolerance > 0.01
        outliers = oracle.MAX_REROUTED_FRACTION * is_moe
        oracle.assert_close(scores, truth[: len(scores)], tolerance, outliers)
        oracle.assert_close(logprobs, truth[len(scores) :], tolerance, outliers)


class Replica:
    """Runs each step on all of a model's shards. A sequence keeps the blocks of its first slot."""

    def __init__(self, *models, slots=3, length=256, step_tokens=512, image_cache_tokens=256):
        groups = [group for group in models[0].layout.groups() if not group.scaling_pass]
        self._recurrent = [i for i, g in enumerate(groups) if g.kind == pb.CacheGroup.RECURRENT]
        self._entries = [
            *itertools.product(range(len(models[0].layout.windows)), range(length // 16))
        ]
        self.config = pb.Allocate(
            blocks=slots * len(self._entries), state_blocks=slots, slots=slots,
            max_sequence_tokens=length, max_step_tokens=step_tokens,
            vocab_size=models[0].decoder.spec.vocab_size, image_cache_tokens=image_cache_tokens,
        )  # fmt: skip
        self._groups = [TensorParallelGroup()]
        if (size := len(models)) > 1:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "group")
                self._groups = [
                    SharedMemoryGroup(path, r, size, torch.float32) for r in range(size)
                ]
        pairs = zip(models, self._groups, strict=True)
        self.runners = [device.runner(model, self.config, group) for model, group in pairs]
        self._sees_ahead = models[0].tower.sees_ahead
        self.next_step, self._slots, self._homes, self._encoded = pb.Step(), {}, {}, set()

    def admit(self, sequence, slot):
        """For a sequence that has run before, this is a prefix hit on all that it has computed."""
        self._slots[sequence], home = slot, self._homes.setdefault(sequence, slot)
        self.next_step.new_sequences.add(
            slot=slot, tokens=sequence.prompt + sequence.result[1], sampling=GREEDY,
            prompt_length=len(sequence.prompt), tiles=sequence.spans,
        )  # fmt: skip
        for block, entry in enumerate(self._entries, home * len(self._entries)):
            self.next_step.block_updates.extend((slot, *entry, block))

    def encode(self, sequence):
        self.next_step.new_tiles.extend(
            tile for id, tile in sequence.tiles.items() if id not in self._encoded
        )
        self._encoded |= sequence.tiles.keys()

    def drop(self, *tiles):
        self.next_step.dropped_tiles.extend(tiles)
        self._encoded -= set(tiles)

    def step(self, *sequences, chunk=256, scores=True, draft=()):
        """Gives each sequence a chunk. Without `scores`, a prompt token's logprob is None."""
        step, self.next_step, outputs = self.next_step, pb.Step(), []
        for sequence in sequences:
            slot, start, size = self._slots[sequence], sequence.computed, len(sequence.prompt)
            end = max(min(start + chunk, size), start + 1) + len(draft)
            while self._sees_ahead and sequence.inside_tile(end):
                end += 1
            count = end - start if scores else max(0, end - max(start, size - 1))
            step.chunks.extend((slot, start, end - start, count))
            if draft:
                step.drafts.add(slot=slot, start=start + 1, tokens=draft)
            for group in self._recurrent:
                step.state_reads.extend((slot, group, self._homes[sequence]) if start else ())
                step.state_writes.extend((slot, group, end, self._homes[sequence]))
            sequence.tokens += [None] * (end - start - count)
            sequence.logprobs += [None] * (end - start - count)
            sequence.computed, outputs = end, outputs + [sequence] * count
        result = self._run(step)
        for sequence, token, logprob in zip(outputs, result.tokens, result.logprobs, strict=True):
            sequence.tokens.append(token)
            sequence.logprobs.append(logprob)

    def generate(self, *sequences, count=6, **options):
        for slot, sequence in enumerate(sequences):
            self.admit(sequence, slot)
            self.encode(sequence)
        self.finish(*sequences, count=count, **options)
        return sequences

    def finish(self, *sequences, count=6, **options):
        while running := [s for s in sequences if len(s.result[1]) < count]:
            self.step(*running, **options)

    def _run(self, step):
        def run(runner):
            try:
                return runner.step(step)
            except BaseException:
                for group in self._groups:
                    group.abort()
                raise

        if len(self.runners) == 1:
            return self.runners[0].step(step)
        with ThreadPoolExecutor(len(self.runners)) as threads:
            return list(threads.map(run, self.runners))[0]  # noqa: RUF015 - to see every error
