"""The adapters of one request, checked."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

from shardline_router.adapters.adapter import Adapter
from shardline_router.adapters.registry import AdapterRegistry
from shardline_router.core import limits
from shardline_router.core.errors import invalid
from shardline_router.core.request import Request

_NEVER = 2**31 - 1


class AdapterWeight(NamedTuple):
    adapter: Adapter
    weight: float
    first_layer: int
    last_layer: int


@dataclass(frozen=True)
class AdapterSet:
    weights: tuple[AdapterWeight, ...] = ()
    gated: Adapter | None = None  # its X-LoRA

    @classmethod
    def of(cls, request: Request, registry: AdapterRegistry, layers: int) -> "AdapterSet":
        if len(request.adapters) > limits.MAX_BLEND:
            raise invalid(
                "adapters", f"may have at most {limits.MAX_BLEND} entries, `model` included"
            )
        weights = []
        for use in request.adapters:
            last = layers - 1 if use.last_layer is None else use.last_layer
            if not abs(use.weight) <= (most := limits.MAX_ADAPTER_WEIGHT):
                raise invalid(
                    "adapters", f"weights must be from -{most} to {most}, not {use.weight}"
                )
            if not 0 <= use.first_layer <= last < layers:
                raise invalid("adapters", f"need 0 <= first_layer <= last_layer < {layers}")
            weights.append(
                AdapterWeight(registry.get(use.name, "adapters"), use.weight, use.first_layer, last)
            )
        if reason := registry.misfit(list({term.adapter for term in weights})):
            raise invalid("adapters", f"is a blend that {reason}")
        gated = [term.adapter for term in weights if term.adapter.info.experts]
        if len(gated) > 1:
            raise invalid("adapters", "may have only one X-LoRA")
        if not gated and (request.scalings or request.freeze_scalings_after is not None):
            field = "scalings" if request.scalings else "freeze_scalings_after"
            raise invalid(field, "needs an X-LoRA; name one in `model` or `adapters`")
        return cls(tuple(weights), gated[0] if gated else None)

    @property
    def adapters(self) -> list[Adapter]:
        return list(dict.fromkeys(term.adapter for term in self.weights))

    @property
    def passes(self) -> int:
        return 2 if self.gated else 1

    @property
    def salt(self) -> bytes:
        """Stands for all that it changes in the KV cache."""
        spelled = [(term.adapter.id, *term[1:]) for term in self.weights]
        return hashlib.sha256(repr(spelled).encode()).digest() if spelled else b""


def scalings_frozen_at(request: Request, prompt_length: int) -> int:
    """The last position with scalings of its own: that of the reply's nth token."""
    after = request.freeze_scalings_after
    return _NEVER if after is None else min(_NEVER, prompt_length + after - 1)
