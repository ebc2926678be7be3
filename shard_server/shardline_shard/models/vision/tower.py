"""What the runner needs of a vision tower."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor


class Tower(ABC):
    """A vision encoder and its projector. Every shard has all of it, so it needs no collectives."""

    hidden_size: int  # the decoder's
    # Level i of an encoding is added to the residual stream after the decoder's block i.
    deepstack_levels: int
    sees_ahead: bool  # in the decoder, a tile's tokens see each other
    working_bytes: int  # the most device memory that `encode` needs, apart from its results

    @property
    def token_bytes(self) -> int:
        """The size of one token's encoding."""
        return 4 * (1 + self.deepstack_levels) * self.hidden_size

    @abstractmethod
    def encode(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        """From uint8 [height, width, 3] on the host, to float32 [tokens, (1 + deepstack levels) *
        hidden size] on the device. The first `hidden_size` columns replace the token's embedding,
        after any scaling of that. A tile of a size that the tower cannot take raises ValueError.
        """
