"""The architecture of an encoder: BERT, RoBERTa and its relatives, or MPNet."""

from dataclasses import dataclass, replace

from shardline_shard.models.families.common import read_activation, read_head_size
from shardline_shard.ops.interface import Activation
from shardline_shard.weights.config import Config

_MAX_TOKEN_TYPES = 1024
_MPNET_PADDING_ID = 1  # whatever its config says
RELATIVE_BUCKETS = 32


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """Names are those of transformers' modules, by default BERT's."""

    architecture: str
    prefix: str  # before every name, in a checkpoint that has a head
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    head_size: int
    intermediate_size: int
    activation: Activation
    norm_eps: float
    positions: int  # the rows of the position embedding
    token_types: int  # the rows of the token type embedding, or 0 if there is none
    # If set, positions count from after this id, and a token with this id has it as its position.
    padding_id: int | None = None

    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    relative_bias: str | None = None  # one table for all layers
    classifier: tuple[str, str] = ("pooler.dense", "classifier")  # with a tanh between them

    @property
    def context_length(self) -> int:
        return self.positions - (0 if self.padding_id is None else self.padding_id + 1)


def read_encoder_spec(config: Config) -> EncoderSpec:
    """For any of `pooling_files.ENCODER_TYPES`."""
    for name in map(str, config.find(list, "architectures") or []):
        if name.endswith(("TokenClassification", "QuestionAnswering", "MultipleChoice")):
            raise config.error(
                f"{name} is not supported; serve an embedding model or a sequence classifier"
            )
    config.require(is_decoder=False, add_cross_attention=False, position_embedding_type="absolute")
    kind = config.get("model_type", "")
    spec = _bert(config, kind)
    if kind != "bert":
        head = ("classifier.dense", "classifier.out_proj")
        spec = replace(spec, prefix="roberta.", classifier=head, padding_id=_padding_id(config))
    if kind == "mpnet":
        config.require(relative_attention_num_buckets=RELATIVE_BUCKETS)
        spec = replace(
            spec, prefix="mpnet.", token_types=0, padding_id=_MPNET_PADDING_ID,
            qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
            attention_out="attention.attn.o", attention_norm="attention.LayerNorm",
            relative_bias="encoder.relative_attention_bias",
        )  # fmt: skip
    if spec.context_length < 1:
        raise config.error("`max_position_embeddings` must be at least `pad_token_id` + 2")
    return spec


def _bert(config: Config, kind: str) -> EncoderSpec:
    hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
    if hidden_size % heads:
        raise config.error("`hidden_size` must be a multiple of `num_attention_heads`")
    if (token_types := config.size("type_vocab_size", default=2)) > _MAX_TOKEN_TYPES:
        raise config.error(f"`type_vocab_size` must be at most {_MAX_TOKEN_TYPES:,}")
    return EncoderSpec(
        architecture=kind,
        prefix="bert.",
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden_size,
        layers=config.size("num_hidden_layers"),
        heads=heads,
        head_size=read_head_size(config, "hidden_size", "num_attention_heads"),
        intermediate_size=config.size("intermediate_size"),
        activation=read_activation(config, "hidden_act", "gelu"),
        norm_eps=config.get("layer_norm_eps", 1e-12),
        positions=config.size("max_position_embeddings", default=512),
        token_types=token_types,
    )


def _padding_id(config: Config) -> int:
    if (id := config.get("pad_token_id", 1)) < 0:
        raise config.error(f"`pad_token_id` must not be negative, but is {id}")
    return id
