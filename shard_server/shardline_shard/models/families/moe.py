"""What the mixture-of-experts families share."""

from collections.abc import Callable
from dataclasses import replace

from shardline_shard.models.spec import MoeSpec, Spec
from shardline_shard.ops.interface import Routing
from shardline_shard.weights.config import Config


def with_experts(
    spec: Spec,
    config: Config,
    block: str,
    modules: tuple[str, str, str],
    sparse: Callable[[int], bool] = lambda _: True,
    sigmoid: bool = False,
    renormalize: bool = True,
) -> Spec:
    """`modules` are an expert's gate, up and down, under `block`.experts.i."""
    count = config.size("num_local_experts", "num_experts")
    chosen = config.size("num_experts_per_tok", "experts_per_token")
    if chosen > count:
        raise config.error(f"`num_experts_per_tok` is {chosen}, but there are only {count} experts")
    size = config.size("moe_intermediate_size", "intermediate_size")
    moe = MoeSpec(Routing(count, chosen, sigmoid, renormalize), size)
    gate, up, down = (f"{block}.experts.{{}}.{module}" for module in modules)
    apart = replace(spec.names, router=f"{block}.gate", expert_in=(gate, up), expert_out=down)
    # As transformers holds them in memory, and saves them if told to.
    stacked = replace(
        apart,
        router="mlp.gate",
        score_correction_bias=apart.score_correction_bias
        and apart.score_correction_bias.replace(block, "mlp"),
        expert_in=("mlp.experts.gate_up_proj",) * 2,
        expert_out="mlp.experts.down_proj",
    )
    layers = [replace(x, moe=moe if sparse(i) else None) for i, x in enumerate(spec.layers)]
    return replace(spec, names=apart, other_names=(stacked,), layers=tuple(layers))
