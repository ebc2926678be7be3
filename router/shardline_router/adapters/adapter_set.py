"""The adapters that one request uses."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

from shardline_router.adapters.adapter import Adapter
from shardline_router.adapters.registry import AdapterRegistry
from shardline_router.core import limits
from shardline_router.core.errors import invalid
from shardline_router.core.request import AdapterUse, Request

_NEVER = 2**31 - 1


class AdapterWeight(NamedTuple):
    """How strongly a request applies one adapter, and in which layers (both ends included)."""

    adapter: Adapter
    weight: float
    first_layer: int
    last_layer: int


@dataclass(frozen=True)
class AdapterSet:
    """It is empty for the base model. All of its adapters fit in the adapter pool at once."""

    weights: tuple[AdapterWeight, ...] = ()
    xlora: Adapter | None = None  # its X-LoRA, if it has one

    @classmethod
    def of(cls, request: Request, registry: AdapterRegistry, layers: int) -> "AdapterSet":
        """Looks up the request's adapters. Raises RequestError if they cannot be used so."""
        if len(request.adapters) > limits.MAX_REQUEST_ADAPTERS:
            raise invalid(
                "adapters",
                f"may have at most {limits.MAX_REQUEST_ADAPTERS} entries, `model` included",
            )
        weights = [_checked(use, registry, layers) for use in request.adapters]
        if reason := registry.misfit(list({entry.adapter for entry in weights})):
            raise invalid("adapters", f"is a blend that {reason}")
        xloras = [entry.adapter for entry in weights if entry.adapter.info.experts]
        if len(xloras) > 1:
            raise invalid("adapters", "may have only one X-LoRA")
        if not xloras and (request.scalings or request.freeze_scalings_after is not None):
            field = "scalings" if request.scalings else "freeze_scalings_after"
            raise invalid(field, "needs an X-LoRA; name one in `model` or `adapters`")
        return cls(tuple(weights), xloras[0] if xloras else None)

    @property
    def adapters(self) -> list[Adapter]:
        return list(dict.fromkeys(entry.adapter for entry in self.weights))

    @property
    def salt(self) -> bytes:
        """Goes into the block hashes, so that only equal adapter sets share blocks. Blocks on disk
        outlive the router, so it covers the adapters' content, and not their names or ids."""
        entries = [(entry.adapter.digest, *entry[1:]) for entry in self.weights]
        return hashlib.sha256(repr(entries).encode()).digest() if entries else b""


def _checked(use: AdapterUse, registry: AdapterRegistry, layers: int) -> AdapterWeight:
    last_layer = layers - 1 if use.last_layer is None else use.last_layer
    if not abs(use.weight) <= (limit := limits.MAX_ADAPTER_WEIGHT):
        raise invalid("adapters", f"weights must be from -{limit} to {limit}, not {use.weight}")
    if not 0 <= use.first_layer <= last_layer < layers:
        raise invalid("adapters", f"need 0 <= first_layer <= last_layer < {layers}")
    adapter = registry.get(use.name, "adapters")
    return AdapterWeight(adapter, use.weight, use.first_layer, last_layer)


def scalings_frozen_at(request: Request, prompt_length: int) -> int:
    """The last position for which X-LoRA runs its scaling pass. Later ones reuse its scalings."""
    after = request.freeze_scalings_after
    return _NEVER if after is None else min(_NEVER, prompt_length + after - 1)
