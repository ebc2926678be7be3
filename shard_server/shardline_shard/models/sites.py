"""Numbers the modules that an adapter can change."""

from dataclasses import dataclass, replace

from shardline_shard.models.partition import Partition
from shardline_shard.models.projections import Projections, WeightSlice, whole
from shardline_shard.models.spec import Names, Spec
from shardline_shard.ops.adapters import LoraTarget


@dataclass(frozen=True)
class LayerSites:
    qkv: LoraTarget
    attention_out: LoraTarget
    mlp_in: LoraTarget  # these two are empty in a layer of experts
    mlp_out: LoraTarget
    end: LoraTarget  # what is added to the residual last


class Sites:
    def __init__(self, spec: Spec, names: Names, share: Partition) -> None:
        self.pieces: list[WeightSlice] = []  # by module number
        vocab, size = share.vocab_parts[share.rank], spec.hidden_size
        # As if it were a matrix from one-hot tokens.
        table = whole(names.embedding, size, spec.vocab_size)
        self.embedding = self._site(0, [replace(table, columns=vocab)], vocab.start)
        self.layers = []
        for layer, kind in enumerate(spec.layers):
            own = Projections(spec, names, share, layer)
            mlp = ([], []) if kind.moe else (own.mlp_in, own.mlp_out)
            groups = (own.qkv, own.attention_out, *mlp, [whole("", size, 0)])
            self.layers.append(LayerSites(*(self._site(layer, pieces) for pieces in groups)))
        self.head = self._site(
            len(spec.layers) - 1, [whole(names.head, spec.vocab_size, size, vocab)]
        )

    def _site(self, layer: int, pieces: list[WeightSlice], first_id: int = 0) -> LoraTarget:
        first, inputs = len(self.pieces), len(pieces[0].columns) if pieces else 0
        self.pieces += pieces
        return LoraTarget(
            layer, first, tuple(len(piece.rows) for piece in pieces), inputs, first_id
        )
