"""Runs one of two `cuda` shards in its own process, without a router."""

from pathlib import Path

from shardline_proto import shard_pb2 as pb
from shardline_shard.distributed.rendezvous import Rendezvous
from shardline_shard.models.loader import load
from shardline_shard.ops.sampling import GREEDY
from shardline_shard.runner import device


def generate(folder, rank, ports, prompt):
    """Gives the prompt's logprobs, five greedy tokens, and their logprobs."""
    model = load(folder, kernels="cuda", rank=rank, proportions=(1, 1), device_index=rank)
    rendezvous = Rendezvous(rank, 2, "127.0.0.1", Path("/nonexistent"))
    if rank == 0:
        ports.put(rendezvous.port)
    port = ports.get() if rank else rendezvous.port
    allocate = pb.Allocate(
        blocks=2, slots=2, max_sequence_tokens=32, max_step_tokens=32, vocab_size=400, session="1",
        reduce_dtype="float32", hosts=["127.0.0.1"] * 2, port=port,
        nccl=model.decoder.ops.device.type == "cuda",
    )  # fmt: skip
    group = rendezvous.group(allocate, model.decoder.ops.device)
    group.join()
    runner, size = device.runner(model, allocate, group), len(prompt)
    new_sequence = pb.NewSequence(tokens=prompt, prompt_length=size, sampling=GREEDY)
    steps = [
        pb.Step(
            new_sequences=[new_sequence],
            block_updates=[0, 0, 0, 1, 0, 0, 1, 0],
            chunks=[0, 0, size, size],
        )
    ]
    steps += [pb.Step(chunks=[0, size + i, 1, 1]) for i in range(4)]
    results = [runner.submit(step)() for step in steps]
    tokens = [token for result in results for token in result.tokens]
    logprobs = [logprob for result in results for logprob in result.logprobs]
    return logprobs[: size - 1], tokens[size - 1 :], logprobs[size - 1 :]
