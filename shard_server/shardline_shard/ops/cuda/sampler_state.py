"""What the CUDA sampler keeps on the device for each slot."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from shardline_shard.ops.sampling import SAMPLING

SETTINGS = np.dtype([*SAMPLING.descr, ("biased", np.int32), ("banned_until", np.int32)])
# Where each setting is in a slot's row of 32-bit words.
FIELDS = {name: field[1] // 4 for name, field in (SETTINGS.fields or {}).items()}


@dataclass(frozen=True)
class SamplerState:
    """Every tensor has a row for each slot."""

    vocab: int  # ids from here up are never sampled
    tokens: Tensor  # int32 [slots, max tokens]
    settings: Tensor  # int32 [slots, SETTINGS as words]
    bias: Tensor  # float32 [slots, logits]; read only if the slot is `biased`
    banned: Tensor  # int8 [slots, logits]: 1 for an id that cannot come before `banned_until`
    counts: Tensor  # int32 [slots, logits]: 1 if in the prompt, plus 2 for each penalized use
    forbidden: Tensor  # int32 [slots, words]: a bit for each id that a grammar rules out
