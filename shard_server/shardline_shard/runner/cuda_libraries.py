"""Offers a loaded model the library kernels that need more than a matrix to be chosen."""

import logging

from shardline_shard.common.errors import LoadError
from shardline_shard.layers.attention import Attention
from shardline_shard.layers.context import Linear
from shardline_shard.models.loaded import Model
from shardline_shard.ops.cuda import CudaOps
from shardline_shard.runner.device import is_usable

log = logging.getLogger(__name__)


def offer_libraries(model: Model, copy_bytes: int) -> None:
    """Second copies of weights may take up to `copy_bytes`."""
    ops = model.decoder.ops
    assert isinstance(ops, CudaOps)
    if model.deterministic:
        log.info("--deterministic uses neither torch's int4 matmul nor FlashInfer")
        return
    if "linear" not in ops.fallbacks:
        matmuls = [x for x in model.decoder.find(Linear) if x is not model.decoder.head.linear]
        ops.tuner.offer_torch_int4([x.weight for x in matmuls], copy_bytes)
    if "attention" not in ops.fallbacks:
        attentions = [layer.params for layer in model.decoder.find(Attention)]
        ops.attention_tuner.offer_flashinfer(attentions, model.kv_format)
    if not is_usable(ops.device):
        raise LoadError(
            "a library's kernel left the GPU unusable, as the warning above says; uninstall "
            "flashinfer-python if it was FlashInfer's, or pass --deterministic, which tries none"
        )
