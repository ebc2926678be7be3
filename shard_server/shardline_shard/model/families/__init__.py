from collections.abc import Callable

from shardline_shard.model.families.gpt2 import gpt2
from shardline_shard.model.families.llama import llama
from shardline_shard.model.spec import Spec
from shardline_shard.weights.config import Config

_FAMILIES: dict[str, Callable[[Config], Spec]] = {"gpt2": gpt2, "llama": llama}


def read_spec(config: Config) -> Spec:
    kind = config.get("model_type", "")
    if kind not in _FAMILIES:
        raise config.error(f"`model_type` {kind!r} is not supported, only {', '.join(_FAMILIES)}")
    for name in config.find(list, "architectures") or []:
        if str(name).endswith(("Classification", "QuestionAnswering")):
            raise config.error(f"{name} does not generate text; serve a causal language model")
    spec = _FAMILIES[kind](config)
    if spec.heads % spec.kv_heads:
        raise config.error(f"{spec.heads} query heads cannot share {spec.kv_heads} KV heads")
    return spec
