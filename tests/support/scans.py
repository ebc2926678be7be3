"""Random inputs for the recurrence, and a way to run it in chunks."""

import torch

from shardline_shard.ops.interface import CONTINUE_STATE, NO_BLOCK, ZERO_STATE, Batch, ScanParams

KINDS = ["delta rule", "mamba2"]


def random_scan(kind, lengths, heads=4, key_heads=2, key_size=24, value_size=40, device="cpu"):
    """Gives the parameters, and each sequence's [queries | keys | values | gates]."""
    torch.manual_seed(0)
    vectors = [-torch.rand(heads) * 3, torch.randn(heads) - 2, torch.randn(heads)]
    rates, bias, skip = (x.to(device) for x in vectors)
    mamba2 = (skip, (0.05, 0.5)) if kind == "mamba2" else ()
    width = 2 * key_heads * key_size + heads * (value_size + (1 if mamba2 else 2))
    sequences = [torch.randn(length, width).bfloat16().float() for length in lengths]
    return ScanParams(key_heads, key_size, value_size, rates, bias, *mamba2), sequences


def in_chunks(ops, params, sequences, chunk):
    """Runs all sequences together, `chunk` tokens of each a step.

    Even sequences update their state in place. Odd ones go back and forth between two blocks, and
    also leave a snapshot after each chunk's first token.
    """
    states = ops.allocate_state(3 * len(sequences), ops.scan_state_shape(params)).fill_(torch.nan)
    outs, gates = [[] for _ in sequences], params.heads * (2 if params.skip is None else 1)
    for turn, start in enumerate(range(0, max(map(len, sequences)), chunk)):
        chunks = {i: x[start : start + chunk] for i, x in enumerate(sequences) if start < len(x)}
        state_in, state_out = [], []
        for i, x in chunks.items():
            source, destination = (3 * i + n % 2 * (i % 2) for n in (turn, turn + 1))
            state_in += [source if start else ZERO_STATE] + [CONTINUE_STATE] * (len(x) - 1)
            between = [3 * i + 2 if i % 2 else NO_BLOCK] + [NO_BLOCK] * len(x)
            state_out += [*between[: len(x) - 1], destination]
        blocks = torch.tensor([state_in, state_out], dtype=torch.int32, device=ops.device)
        batch = Batch(*blocks[[0, 0, 0]], state_in=blocks[0], state_out=blocks[1])
        x = torch.cat([*chunks.values()]).to(ops.device, ops.dtype)
        out = ops.record(
            lambda qkv, x, batch=batch: ops.scan(qkv, x[:, -gates:], params, states, batch),
            x[:, :-gates].contiguous(),
            x,
        )(len(x))
        for i, rows in zip(chunks, out.split([*map(len, chunks.values())]), strict=True):
            outs[i].append(rows.float().cpu().clone())
    return torch.cat([rows for out in outs for rows in out])
