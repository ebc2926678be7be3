"""Writes GGUF files of IQ4_NL, IQ4_XS or MXFP4. The gguf package can only read the first two."""

from unittest import mock

import gguf
import numpy as np
import torch

from support import families, gguf_files, models, oracle

NAMES = ["IQ4_NL", "IQ4_XS", "MXFP4"]
_VALUES = np.array(gguf.quants.IQ4_NL.kvalues)
_package_quantize = gguf.quantize


def _quantize(data, kind):
    if not kind.name.startswith("IQ4"):
        return _package_quantize(data, kind)
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][0] // 32, 32)
    scales = np.abs(blocks).max(2) / 113
    if kind.name == "IQ4_NL":
        header = scales.astype(np.float16).view(np.uint8)
    else:
        outer = (scales.max(1, keepdims=True) / 31).astype(np.float16)
        steps = np.rint(scales / outer).clip(1, 31).astype(int)
        scales, fields = outer * steps, steps + 32
        high = (fields >> 4 << 2 * np.arange(8)).sum(1, keepdims=True).astype("<u2")
        low = (fields[:, ::2] & 15 | fields[:, 1::2] << 4).astype(np.uint8)
        header = np.hstack([outer.view(np.uint8), high.view(np.uint8), low])
    codes = np.searchsorted((_VALUES[1:] + _VALUES[:-1]) / 2, blocks / scales[..., None])
    pairs = (codes[..., :16] | codes[..., 16:] << 4).astype(np.uint8).reshape(len(blocks), -1)
    return np.hstack([header, pairs]).reshape(*data.shape[:-1], -1)


def llama(folder, name):
    """Gives a random model's file, and an oracle with the weights that the package reads in it."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8}
    models.llama(folder, num_hidden_layers=1, **sizes)
    with mock.patch("gguf.quantize", _quantize):
        path = gguf_files.write(folder, folder / "model.gguf", "llama", name)

    def rounded(key, tensor):
        kind = gguf_files.TYPES[name if tensor.ndim == 2 else "F32"]
        values = gguf.dequantize(_quantize(tensor.float().numpy(), kind), kind)
        return {key: torch.from_numpy(values)}

    families.rewrite(folder, rounded)
    return path, oracle.load(folder)
