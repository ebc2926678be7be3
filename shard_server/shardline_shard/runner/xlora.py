"""X-LoRA's part of a step.

An X-LoRA weighs its LoRA experts anew for every token. A first run of the model, the *scaling
pass*, gives the token's hidden state. A small classifier turns that into *scalings*, a weight for
each expert in each module, which the main pass then applies.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.xlora import Classifier
from shardline_shard.ops.adapters import MAX_XLORA_EXPERTS
from shardline_shard.ops.interface import Ops
from shardline_shard.runner.rows import Rows

_MAX_CLASSIFIER_ROWS = 256  # in one replay


class _DeviceClassifier:
    """Called with hidden states [rows, hidden size], it gives scalings [rows, modules, experts]."""

    def __init__(self, ops: Ops[Any], classifier: Classifier) -> None:
        self._classifier = classifier
        self.scaling_index = classifier.scaling_index.to(ops.device)
        matrices = [ops.matrix([weight], bias) for weight, bias in classifier.layers]

        def forward(x: Tensor) -> Tensor:
            for matrix in matrices[:-1]:
                x = ops.linear(x, matrix)
                x = ops.activate(x, "relu", gated=False) if classifier.relu else x
            return ops.linear(x, matrices[-1])

        width = classifier.layers[0][0].shape[1]
        self._input = torch.zeros(_MAX_CLASSIFIER_ROWS, width, dtype=ops.dtype, device=ops.device)
        self._replay = ops.record(forward, self._input)
        shape = 1, max(1, len(classifier.modules)), len(classifier.experts)
        constant = torch.full(shape, classifier.scaling_pass_value)
        self.in_scaling_pass = classifier.keep_top_k(constant).to(ops.device)
        self.acts_in_scaling_pass = bool(classifier.scaling_pass_value)

    def __call__(self, hidden: Tensor) -> Tensor:
        parts = []
        for part in hidden.split(_MAX_CLASSIFIER_ROWS):
            self._input[: len(part)] = part
            parts.append(self._classifier.scalings(self._replay(len(part))))
        return torch.cat(parts)


@dataclass
class _Sequence:
    classifier: _DeviceClassifier
    scalings_frozen_at: int  # later positions reuse this one's scalings
    reports_scalings: bool
    latest: Tensor | None = None  # the scalings of the last position that had a scaling pass


class XLoraScalings:
    def __init__(self, ops: Ops[Any], scalings: Tensor) -> None:
        """`scalings` is AdapterTables.scalings, which this fills before each pass."""
        self._ops, self._scalings = ops, scalings
        self._classifiers: dict[int, _DeviceClassifier] = {}  # by adapter index
        self._sequences: dict[int, _Sequence] = {}  # by slot, if it has an X-LoRA

    def place(self, adapter_index: int, classifier: Classifier | None) -> None:
        self._classifiers.pop(adapter_index, None)
        if classifier:
            self._classifiers[adapter_index] = _DeviceClassifier(self._ops, classifier)

    def acts_in_scaling_pass(self, adapter_index: int) -> bool:
        return self._classifiers[adapter_index].acts_in_scaling_pass

    def admit(self, sequence: pb.NewSequence, adapter_index: int | None) -> None:
        """`adapter_index` is that of the sequence's X-LoRA, if it has one."""
        self._sequences.pop(sequence.slot, None)
        if adapter_index is not None:
            self._sequences[sequence.slot] = _Sequence(
                self._classifiers[adapter_index],
                sequence.scalings_frozen_at,
                sequence.reports_scalings,
            )

    def set_scalings(self, rows: Rows, scaling_pass: Callable[[Rows], Tensor]) -> list[Tensor]:
        """Writes the main pass's scalings for these rows, and gives those to report."""
        if not self._sequences:
            return []
        chunks = [
            (row, chunk, sequence)
            for row, chunk in rows.with_first_rows()
            if (sequence := self._sequences.get(chunk.slot))
        ]
        not_frozen = [
            field
            for _, chunk, sequence in chunks
            if (count := min(chunk.length, sequence.scalings_frozen_at + 1 - chunk.start)) > 0
            for field in chunk._replace(length=count, num_outputs=0)
        ]
        by_slot = self._classify(Rows(not_frozen), scaling_pass) if not_frozen else {}
        reports = []
        for row, chunk, sequence in chunks:
            if (new := by_slot.get(chunk.slot)) is not None:
                sequence.latest = new[-1:]
            assert sequence.latest is not None
            frozen = sequence.latest.expand(chunk.length - (0 if new is None else len(new)), -1, -1)
            scalings = frozen if new is None else torch.cat([new, frozen]) if len(frozen) else new
            self._write(row, scalings, sequence.classifier)
            if sequence.reports_scalings:
                reports.append(scalings[chunk.length - chunk.num_outputs :].flatten())
        return reports

    def _classify(self, rows: Rows, scaling_pass: Callable[[Rows], Tensor]) -> dict[int, Tensor]:
        """Runs the scaling pass and the classifiers. Gives each slot's scalings."""
        by_classifier = defaultdict(list)
        for row, chunk in rows.with_first_rows():
            classifier = self._sequences[chunk.slot].classifier
            by_classifier[classifier].append((row, chunk))
            if classifier.acts_in_scaling_pass:
                constant = classifier.in_scaling_pass.expand(chunk.length, -1, -1)
                self._write(row, constant, classifier)
        hidden = scaling_pass(rows)
        by_slot: dict[int, Tensor] = {}
        for classifier, chunks in by_classifier.items():
            scalings = classifier(torch.cat([hidden[row : row + c.length] for row, c in chunks]))
            parts = scalings.split([chunk.length for _, chunk in chunks])
            by_slot |= {chunk.slot: part for (_, chunk), part in zip(chunks, parts, strict=True)}
        return by_slot

    def _write(self, first_row: int, scalings: Tensor, classifier: _DeviceClassifier) -> None:
        padded = torch.nn.functional.pad(scalings, (0, MAX_XLORA_EXPERTS - scalings.shape[2]))
        out = self._scalings[first_row : first_row + len(scalings)]
        torch.index_select(padded, 1, classifier.scaling_index, out=out)
