"""X-LoRA's part of a step: the scaling pass, the classifier, and scalings for the real pass."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.xlora import Gate
from shardline_shard.ops.adapters import MAX_XLORA_EXPERTS
from shardline_shard.ops.interface import Ops
from shardline_shard.runner.rows import Rows

_CLASSIFIER_ROWS = 256


class _Classifier:
    def __init__(self, ops: Ops[Any], gate: Gate) -> None:
        self.gate, self.sources = gate, gate.sources.to(ops.device)
        matrices = [ops.matrix([weight], bias) for weight, bias in gate.layers]

        def forward(x: Tensor) -> Tensor:
            for matrix in matrices[:-1]:
                x = ops.linear(x, matrix)
                x = ops.activate(x, "relu", gated=False) if gate.relu else x
            return ops.linear(x, matrices[-1])

        width = gate.layers[0][0].shape[1]
        self._input = torch.zeros(_CLASSIFIER_ROWS, width, dtype=ops.dtype, device=ops.device)
        self._replay = ops.record(forward, self._input)
        flat = torch.full((1, max(1, len(gate.modules)), len(gate.experts)), gate.pass_value)
        self.in_scaling_pass = gate.limited(flat).to(ops.device)
        self.acts_in_scaling_pass = bool(gate.pass_value)

    def __call__(self, hidden: Tensor) -> Tensor:
        parts = []
        for part in hidden.split(_CLASSIFIER_ROWS):
            self._input[: len(part)] = part
            parts.append(self.gate.scalings(self._replay(len(part))))
        return torch.cat(parts)


@dataclass
class _Slot:
    classifier: _Classifier
    scalings_frozen_at: int  # later positions take this one's scalings
    reports: bool
    last: Tensor | None = None  # the scalings of the last position that had its own


class Gating:
    def __init__(self, ops: Ops[Any], scalings: Tensor) -> None:
        self._ops, self._scalings = ops, scalings
        self._classifiers: dict[int, _Classifier] = {}  # by adapter_index
        self._slots: dict[int, _Slot] = {}

    def place(self, adapter_index: int, gate: Gate | None) -> None:
        self._classifiers.pop(adapter_index, None)
        if gate:
            self._classifiers[adapter_index] = _Classifier(self._ops, gate)

    def acts_in_scaling_pass(self, adapter_index: int) -> bool:
        return self._classifiers[adapter_index].acts_in_scaling_pass

    def admit(self, new_sequence: pb.NewSequence, adapter_index: int | None) -> None:
        self._slots.pop(new_sequence.slot, None)
        if adapter_index is not None:
            own = _Slot(
                self._classifiers[adapter_index],
                new_sequence.scalings_frozen_at,
                new_sequence.reports_scalings,
            )
            self._slots[new_sequence.slot] = own

    def run(self, rows: Rows, scaling_pass: Callable[[Rows], Tensor]) -> list[Tensor]:
        """Fills in the scalings of these rows, and gives those that were asked for."""
        if not self._slots:
            return []
        chunks = [(row, c, own) for row, c in rows.placed() if (own := self._slots.get(c.slot))]
        # Of each chunk, the tokens up to where its scalings are frozen.
        live = [
            chunk._replace(length=count, outputs=0)
            for _, chunk, own in chunks
            if (count := min(chunk.length, own.scalings_frozen_at + 1 - chunk.start)) > 0
        ]
        fresh = self._classify(Rows(live), scaling_pass) if live else {}
        reports = []
        for row, chunk, own in chunks:
            if (mixes := fresh.get(chunk.slot)) is not None:
                own.last = mixes[-1:]
            assert own.last is not None
            rest = own.last.expand(chunk.length - (0 if mixes is None else len(mixes)), -1, -1)
            mixes = rest if mixes is None else torch.cat([mixes, rest]) if len(rest) else mixes
            self._write(row, mixes, own.classifier)
            if own.reports:
                reports.append(mixes[chunk.length - chunk.outputs :].flatten())
        return reports

    def _classify(self, rows: Rows, scaling_pass: Callable[[Rows], Tensor]) -> dict[int, Tensor]:
        users = defaultdict(list)
        for row, chunk in rows.placed():
            classifier = self._slots[chunk.slot].classifier
            users[classifier].append((row, chunk))
            if classifier.acts_in_scaling_pass:
                self._write(
                    row, classifier.in_scaling_pass.expand(chunk.length, -1, -1), classifier
                )
        hidden = scaling_pass(rows)
        found: dict[int, Tensor] = {}
        for classifier, own in users.items():
            mixes = classifier(torch.cat([hidden[row : row + chunk.length] for row, chunk in own]))
            parts = mixes.split([chunk.length for _, chunk in own])
            found |= {chunk.slot: part for (_, chunk), part in zip(own, parts, strict=True)}
        return found

    def _write(self, row: int, mixes: Tensor, classifier: _Classifier) -> None:
        padded = torch.nn.functional.pad(mixes, (0, MAX_XLORA_EXPERTS - mixes.shape[2]))
        torch.index_select(
            padded, 1, classifier.sources, out=self._scalings[row : row + len(mixes)]
        )
