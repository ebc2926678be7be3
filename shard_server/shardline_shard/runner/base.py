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
from shardline_shard.models.decoder import ImageTokens
from shardline_shard.models.loaded import Model
from shardline_shard.ops.interface import NO_BLOCK, ZERO_STATE, Batch
from shardline_shard.runner.adapters import DeviceAdapters
from shardline_shard.runner.images import TEXT, SessionImages
from shardline_shard.runner.rows import Rows

# Waits for a step's grammar masks. A runner calls it once, just before it samples.
AwaitMasks: TypeAlias = Callable[[], pb.Masks]
# Waits for a step's result. It may be called from another thread.
AwaitResult: TypeAlias = Callable[[], pb.StepResult]
# What a pass reads for each row, in the order of _PADDING. A runner has only those that its model
# needs, and a pass without images leaves out the last two.
PassInputs: TypeAlias = list[list[int]]
# The inputs of a row that only fills up a pass, by their names in Batch and ImageRows.
_PADDING = {
    "slots": 0, "positions": 0, "state_in": ZERO_STATE, "state_out": NO_BLOCK, "rope_rows": 0,
    "encoding_rows": TEXT, "last_visible": 0,
}  # fmt: skip


def no_masks() -> pb.Masks:
    return pb.Masks()


class Pass(enum.Flag):
    """Each kind is recorded separately, so a step runs no kernel for a feature that it lacks."""

    PLAIN = 0
    WITH_ADAPTERS = enum.auto()
    SCALING = enum.auto()  # X-LoRA's first pass, which ends with the hidden states
    IMAGES = enum.auto()  # some rows are image tokens; this makes no difference to the head
    WITH_TAIL = enum.auto()  # an image token needs logits, and the head's tail takes only text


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
        has_images = bool(model.tower and config.image_cache_tokens)
        has_mrope = has_images and bool(model.decoder.spec.mrope_sections)
        self.caches = model.layout.allocate(
            ops, config.blocks + spare_blocks, config.state_blocks, config.max_sequence_tokens,
            spare_rope_rows=config.max_step_tokens * has_mrope,
        )  # fmt: skip
        self._adapters = None if adapters is None else DeviceAdapters(model, config, adapters)
        self._images = SessionImages(model, config, self.caches.rope_tables) if has_images else None
        self._passes = [Pass.PLAIN, *[Pass.WITH_ADAPTERS, Pass.SCALING] * bool(self._adapters)]
        self._image_passes = [kind | Pass.IMAGES for kind in self._passes if has_images]
        if has_images and model.decoder.tail:
            self._image_passes.append(Pass.IMAGES | Pass.WITH_TAIL)
        names = ["slots", "positions"]
        names += ["state_in", "state_out"] * (model.layout.state_group is not None)
        names += ["rope_rows"] * has_mrope + ["encoding_rows", "last_visible"] * has_images
        self._padding = {name: _PADDING[name] for name in names}  # for each of its PassInputs

    def submit(self, step: pb.Step, masks: AwaitMasks = no_masks) -> AwaitResult:
        """Starts a step. On a GPU it returns once the work is queued, and any tiles are encoded."""
        self.slots.admit(*step.new_sequences)
        if step.drafts:
            self.slots.set_drafts(step.drafts)
        if step.block_updates:
            self.slots.set_blocks(step.block_updates)
        if self._images:
            self._images.apply(step)

        rows, kind, scalings = Rows.of(step), Pass.PLAIN, []
        if adapters := self._adapters:
            adapters.apply(step)
            scalings = adapters.xlora.set_scalings(rows, partial(self._run_scaling_pass, step))
            kind = Pass.WITH_ADAPTERS if adapters.used_by_any(rows.slots) else kind
        if not rows.slots:  # the step only encodes tiles
            masks()
            return pb.StepResult
        inputs, copies = self._pass_inputs(step, rows, kind)
        if self._images:
            kind = self._add_image_inputs(self._images, kind, rows, inputs)
        result = self._forward_and_sample(kind, rows, inputs, masks, scalings)
        self._copy_states(copies)
        if self._images and (failed := self._images.failed_outputs(rows)):
            return partial(_with_failures, result, failed)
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
        return kind in (Pass.PLAIN, Pass.IMAGES) and self._decoder.tail > 0

    def _hidden_states(
        self, kind: Pass, tokens: Tensor, inputs: Sequence[Tensor], tiles: Tensor | None = None
    ) -> Tensor:
        """At the image rows, `tokens` must have the model's `pad_id`."""
        batch, caches, images = self._batch(kind, inputs, tiles), self.caches.by_layer, None
        if self._images and Pass.IMAGES in kind:
            images = ImageTokens(self._images.cache.encodings, inputs[-2])
        skips_tail = self._skips_tail(kind)
        return self._decoder.hidden(tokens, batch, caches, self._group, skips_tail, images)

    def _logits(self, kind: Pass, hidden: Tensor, tokens: Tensor | None, batch: Batch) -> Tensor:
        """For some rows of `_hidden_states`. It needs their tokens only if it `_skips_tail`."""
        if tokens is not None and self._skips_tail(kind):
            hidden = self._decoder.finish(hidden, tokens, batch, self.caches.by_layer, self._group)
        return self._decoder.logits(self._ops.as_activations(hidden), batch, self._group)

    def _batch(self, kind: Pass, inputs: Sequence[Tensor], tiles: Tensor | None = None) -> Batch:
        """`inputs` are PassInputs on the device."""
        named = dict(zip(self._padding, inputs, strict=False))
        named.pop("encoding_rows", None)
        if not (self._images and self._images.sees_ahead and Pass.IMAGES in kind):
            named.pop("last_visible", None)
        first_group, adapters = 0, None
        if self._adapters and Pass.SCALING in kind:
            first_group, adapters = self._layout.groups_per_pass, self._adapters.for_scaling_pass
        elif self._adapters and Pass.WITH_ADAPTERS in kind:
            adapters = self._adapters.for_main_pass
        tables = self.slots.block_tables[:, first_group:].to(self._ops.device)
        return Batch(
            **named, block_tables=tables, tiles=tiles, adapters=adapters, attention_plans={}
        )

    def _run_scaling_pass(self, step: pb.Step, rows: Rows) -> Tensor:
        kind = Pass.SCALING
        inputs, copies = self._pass_inputs(step, rows, kind)
        if self._images:
            kind = self._add_image_inputs(self._images, kind, rows, inputs)
        hidden = self._forward(kind, rows, inputs)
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

    def _add_image_inputs(
        self, images: SessionImages, kind: Pass, rows: Rows, inputs: PassInputs
    ) -> Pass:
        """Completes `inputs`, and gives the kind of pass that they need."""
        found = images.prepare(rows, may_cut_tiles=kind is Pass.SCALING)
        if "rope_rows" in self._padding:
            inputs.append(found.rope_rows)
        if not found.encoding_rows:
            return kind
        inputs += found.encoding_rows, found.last_visible
        if self._skips_tail(kind) and any(found.encoding_rows[i] != TEXT for i in rows.output_rows):
            kind |= Pass.WITH_TAIL
        return kind | Pass.IMAGES

    def _copy_states(self, copies: list[tuple[int, int]]) -> None:
        for states in self.caches.states:
            for source, destination in copies:
                states[:, destination] = states[:, source]


def _with_failures(wait: AwaitResult, outputs: list[int]) -> pb.StepResult:
    """Reports these outputs as if their logits had not been finite."""
    result = wait()
    for output in outputs:
        result.tokens[output] = -1
    return result
