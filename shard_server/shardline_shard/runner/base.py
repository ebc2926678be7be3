"""What running a step involves on every device."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Generic, Protocol, TypeAlias, TypeVar

from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.packed import PackedAdapter
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loaded import Model
from shardline_shard.ops.interface import Batch
from shardline_shard.runner.adapters import DeviceAdapters
from shardline_shard.runner.rows import Rows

# Waits for a step's grammar masks. A runner calls it once, just before it samples.
AwaitMasks: TypeAlias = Callable[[], pb.Masks]
# Waits for a step's result. It may be called from another thread.
AwaitResult: TypeAlias = Callable[[], pb.StepResult]
# What a pass reads for each row: its slot, its position, and for a recurrent model Batch's
# state_in and state_out.
PassInputs: TypeAlias = list[list[int]]


def no_masks() -> pb.Masks:
    return pb.Masks()


class Pass(enum.Enum):
    """Each kind is recorded separately, so a step without adapters runs no kernel for them."""

    PLAIN = enum.auto()
    WITH_ADAPTERS = enum.auto()
    SCALING = enum.auto()  # X-LoRA's first pass, which ends with the hidden states


class Slots(Protocol):
    """What a runner holds for each running sequence. The router can rebuild all of it."""

    block_tables: Tensor  # int32 [slots, cache groups, max blocks]

    def admit(self, *sequences: pb.NewSequence) -> None: ...
    def set_drafts(self, drafts: Sequence[pb.Draft]) -> None: ...
    def set_blocks(self, block_updates: Sequence[int]) -> None: ...


S = TypeVar("S", bound=Slots)


class ModelRunner(ABC, Generic[S]):
    """Runs one session's steps, in the order in which they are submitted, from one thread.

    It owns the session's caches and slots. Every shard of a replica must get the same steps. Only
    rank 0's results count, but all shards learn the sampled tokens, for the next step to read.
    A subclass decides how a pass is launched, and where sampling happens.
    """

    def __init__(
        self,
        model: Model,
        config: pb.Allocate,
        group: TensorParallelGroup,
        adapters: Mapping[str, PackedAdapter] | None,
        slots: S,
        spare_blocks: int = 0,
    ) -> None:
        self._decoder, self._layout, self._group = model.decoder, model.layout, group
        self._ops = ops = model.decoder.ops
        self.slots = slots
        self.caches = model.layout.allocate(
            ops, config.blocks + spare_blocks, config.state_blocks, config.max_sequence_tokens
        )
        self._adapters = None if adapters is None else DeviceAdapters(model, config, adapters)
        self._passes = list(Pass) if self._adapters else [Pass.PLAIN]
        self._num_inputs = 2 if model.layout.state_group is None else 4

    def submit(self, step: pb.Step, masks: AwaitMasks = no_masks) -> AwaitResult:
        """Starts a step. On a GPU it returns as soon as the work is queued."""
        self.slots.admit(*step.new_sequences)
        if step.drafts:
            self.slots.set_drafts(step.drafts)
        if step.block_updates:
            self.slots.set_blocks(step.block_updates)

        rows, kind, scalings = Rows.of(step), Pass.PLAIN, []
        if adapters := self._adapters:
            adapters.apply(step)
            scalings = adapters.xlora.set_scalings(rows, partial(self._run_scaling_pass, step))
            kind = Pass.WITH_ADAPTERS if adapters.used_by_any(rows.slots) else kind
        inputs, copies = self._pass_inputs(step, rows, kind)
        result = self._forward_and_sample(kind, rows, inputs, masks, scalings)
        self._copy_states(copies)
        return result

    def step(self, step: pb.Step, masks: AwaitMasks = no_masks) -> pb.StepResult:
        """Runs a step to its end."""
        return self.submit(step, masks)()

    @abstractmethod
    def _forward(self, kind: Pass, rows: Rows, inputs: PassInputs) -> Tensor:
        """The rows' hidden states, which last until the next pass."""

    @abstractmethod
    def _forward_and_sample(
        self, kind: Pass, rows: Rows, inputs: PassInputs, masks: AwaitMasks, scalings: list[Tensor]
    ) -> AwaitResult:
        """Also appends the sampled tokens to their slots. `scalings` go into the result."""

    def _skips_tail(self, kind: Pass) -> bool:
        """Whether the decoder's tail runs with the head. X-LoRA needs it in the pass itself."""
        return kind is Pass.PLAIN and self._decoder.tail > 0

    def _hidden_states(self, kind: Pass, tokens: Tensor, batch: Batch) -> Tensor:
        caches = self.caches.by_layer
        return self._decoder.hidden(tokens, batch, caches, self._group, self._skips_tail(kind))

    def _logits(self, kind: Pass, hidden: Tensor, tokens: Tensor | None, batch: Batch) -> Tensor:
        """For some rows of `_hidden_states`. It needs their tokens only if it `_skips_tail`."""
        if tokens is not None and self._skips_tail(kind):
            hidden = self._decoder.finish(hidden, tokens, batch, self.caches.by_layer, self._group)
        return self._decoder.logits(self._ops.as_activations(hidden), batch, self._group)

    def _batch(self, kind: Pass, inputs: Sequence[Tensor], tiles: Tensor | None = None) -> Batch:
        """`inputs` are PassInputs on the device."""
        slots, positions, *states = inputs
        first_group, adapters = 0, None
        if self._adapters and kind is Pass.SCALING:
            first_group, adapters = self._layout.groups_per_pass, self._adapters.for_scaling_pass
        elif self._adapters and kind is Pass.WITH_ADAPTERS:
            adapters = self._adapters.for_main_pass
        tables = self.slots.block_tables[:, first_group:].to(self._ops.device)
        return Batch(positions, slots, tables, tiles, adapters, *states)

    def _run_scaling_pass(self, step: pb.Step, rows: Rows) -> Tensor:
        inputs, copies = self._pass_inputs(step, rows, Pass.SCALING)
        hidden = self._forward(Pass.SCALING, rows, inputs)
        self._copy_states(copies)
        return self._ops.as_activations(hidden)

    def _pass_inputs(
        self, step: pb.Step, rows: Rows, kind: Pass
    ) -> tuple[PassInputs, list[tuple[int, int]]]:
        """Also gives the states to copy after the pass."""
        if (group := self._layout.state_group) is None:
            return [rows.slots, rows.positions], []
        if kind is Pass.SCALING:
            group += self._layout.groups_per_pass
        state_in, state_out, copies = rows.state_blocks(step, group)
        return [rows.slots, rows.positions, state_in, state_out], copies

    def _copy_states(self, copies: list[tuple[int, int]]) -> None:
        for states in self.caches.states:
            for source, destination in copies:
                states[:, destination] = states[:, source]
