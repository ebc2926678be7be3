"""What a back end's sampler reads and writes."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardline_proto import shard_pb2 as pb

GREEDY = pb.Sampling(top_p=1, typical_p=1, repetition_penalty=1)

Ints: TypeAlias = NDArray[np.int32]
Floats: TypeAlias = NDArray[np.float32]


# Mirrors Sampling in csrc/kernels.h.
SAMPLING = np.dtype(
    [
        ("seed", np.uint64),
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("typical_p", np.float32),
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("top_k", np.int32),
        ("top_logprobs", np.int32),
        ("prompt_length", np.int32),
        ("relative_frequency", np.int32),
        ("processed_logprobs", np.int32),
    ]
)


@dataclass(slots=True)
class SampleBatch:
    """Row i samples the token at positions[i] of slots[i]. Inside the prompt, it only scores it."""

    slots: Ints  # [rows]
    positions: Ints  # [rows]
    settings: NDArray[np.void]  # SAMPLING [all slots]
    history: Ints  # [all slots, max length]
    vocab: int  # ids from here up are never chosen
    bias_starts: Ints  # [rows + 1]: where each row's logit biases start in the next two
    bias_ids: Ints
    bias_values: Floats
    mask_of: Ints  # [rows]: an index into `masks`, or -1
    masks: Ints  # [any, words]: a bit for each id that may be chosen


@dataclass(slots=True)
class Samples:
    tokens: Ints  # [rows]; -1 where the logits are not finite
    logprobs: Floats  # [rows]
    top_ids: Ints  # [rows, the highest top_logprobs in the batch]
    top_logprobs: Floats

    @classmethod
    def zeros(cls, batch: SampleBatch) -> "Samples":
        rows, top = len(batch.slots), max(batch.settings["top_logprobs"][batch.slots].tolist())
        return cls(
            np.zeros(rows, np.int32),
            np.zeros(rows, np.float32),
            np.zeros((rows, top), np.int32),
            np.zeros((rows, top), np.float32),
        )


def mask_words(masks: pb.Masks, vocab: int) -> Ints:
    """The masks as int32 [masked slots, words]."""
    return np.frombuffer(bytearray(masks.bits), np.int32).reshape(-1, -(-vocab // 32))
