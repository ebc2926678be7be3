"""What GGUF's K-quants have in common: whole sub-scales under one float for 256 inputs."""

from dataclasses import dataclass

SUPER_BLOCK = 256


@dataclass(frozen=True)
class SuperBlockFormat:
    """This mirrors the struct in csrc/matrix.h.

    With mins, a weight is scale * sub-scale * code + min_scale * min, and the sub-scales and mins
    are unsigned. Without, it is scale * sub-scale * (code - middle code), and they are signed.
    """

    sub_block: int  # inputs that share a sub-scale
    field_bits: int  # of a sub-scale or a min
    has_mins: bool


# By the bits of a code, so Q2_K to Q6_K.
FORMATS = {
    2: SuperBlockFormat(16, 4, True),
    3: SuperBlockFormat(16, 6, False),
    4: SuperBlockFormat(32, 6, True),
    5: SuperBlockFormat(32, 6, True),
    6: SuperBlockFormat(16, 8, False),
}
