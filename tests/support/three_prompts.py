"""Drives a runner with three sequences, through steps that mix prompts and decoding."""

import random

from shardline_proto import shard_pb2 as pb
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.ops.sampling import GREEDY
from shardline_shard.runner import device
from support import oracle

PROMPTS = [random.Random(n).choices(range(400), k=n) for n in (21, 5, 9)]
CONFIG = pb.Allocate(
    blocks=8,
    slots=4,
    max_sequence_tokens=32,
    max_step_tokens=32,
    vocab_size=400,
    max_top_logprobs=2,
)


def started(model, sampling=GREEDY):
    """The first prompt is read in two chunks, the second of them beside the others' decoding."""
    runner = device.runner(model, CONFIG, TensorParallelGroup())
    new_sequences = [
        pb.NewSequence(slot=slot, tokens=prompt, prompt_length=len(prompt), sampling=sampling)
        for slot, prompt in enumerate(PROMPTS)
    ]
    blocks = [
        n for slot in range(3) for index in (0, 1) for n in (slot, 0, index, 2 * slot + 1 - index)
    ]
    first = pb.Step(
        new_sequences=new_sequences,
        block_updates=blocks,
        chunks=[1, 0, 5, 5, 2, 0, 9, 9, 0, 0, 10, 10],
    )
    return runner, [first, pb.Step(chunks=[1, 5, 1, 1, 2, 9, 1, 1, 0, 10, 11, 11])]


def decoding(count):
    return [
        pb.Step(chunks=[1, 6 + i, 1, 1, 2, 10 + i, 1, 1, 0, 21 + i, 1, 1]) for i in range(count)
    ]


def generate(model, sampling=GREEDY):
    runner, steps = started(model, sampling)
    steps += decoding(4)
    pending = [runner.submit(step) for step in steps]  # all before any result is read
    outputs = [[], [], []]
    for step, result in zip(steps, pending, strict=True):
        pairs = zip(result().tokens, result().logprobs, strict=True)
        for slot, count in zip(step.chunks[::4], step.chunks[3::4], strict=True):
            outputs[slot] += [next(pairs) for _ in range(count)]
    return outputs


def check(model, folder, tolerance):
    for prompt, outputs in zip(PROMPTS, generate(model), strict=True):
        tokens, logprobs = (list(column) for column in zip(*outputs, strict=True))
        cut = len(prompt) - 1
        assert tokens[:cut] == prompt[1:]
        oracle.check(
            oracle.cached(folder), prompt, (logprobs[:cut], tokens[cut:], logprobs[cut:]), tolerance
        )
