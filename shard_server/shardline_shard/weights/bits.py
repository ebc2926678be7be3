"""Packs and unpacks 2-, 3-, 4- and 8-bit integers in int32 words."""

import math

import torch
from torch import Tensor


def words_for(values: range, bits: int) -> tuple[range, slice]:
    """Gives the int32 words that hold these values, and the slice to take after unpacking."""
    # A run is the fewest values that fill whole words: for 3 bits, 32 values in 3 words.
    per_run, run_words = 32 // math.gcd(bits, 32), bits // math.gcd(bits, 32)
    first, last = values.start // per_run, -(-values.stop // per_run)
    skipped = first * per_run
    words = range(first * run_words, last * run_words)
    return words, slice(values.start - skipped, values.stop - skipped)


def unpack(words: Tensor, bits: int) -> Tensor:
    """Reads each row of int32 words as a little-endian stream of unsigned values; gives uint8."""
    rows = len(words)
    if bits == 3:
        words = torch.nn.functional.pad(words, (0, -words.shape[1] % 3))
    data = words.reshape(-1).contiguous().view(torch.uint8)
    if bits == 3:
        triples = data.view(-1, 3).int()
        data = triples[:, 0] | triples[:, 1] << 8 | triples[:, 2] << 16
    fields = [(data >> shift) & (2**bits - 1) for shift in range(0, math.lcm(bits, 8), bits)]
    return torch.stack([field.to(torch.uint8) for field in fields], dim=-1).view(rows, -1)


def pack(values: Tensor, bits: int) -> Tensor:
    """The inverse of `unpack`, for rows that fill whole words."""
    per_run, run_bytes = math.lcm(bits, 8) // bits, math.lcm(bits, 8) // 8
    runs = values.reshape(-1, per_run)
    number = torch.zeros(len(runs), dtype=torch.int32, device=values.device)
    for index in range(per_run):
        number |= runs[:, index].int() << index * bits
    data = torch.stack([(number >> 8 * byte).to(torch.uint8) for byte in range(run_bytes)], dim=1)
    return data.view(len(values), -1).view(torch.int32)
