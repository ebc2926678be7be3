"""GGUF's IQ4_NL, IQ4_XS and MXFP4 blocks, against the gguf package."""

import gguf
import numpy as np
import pytest
import torch

from shardline_shard.common.errors import LoadError
from shardline_shard.ops.cpu import CpuOps
from shardline_shard.weights.gguf.blocks import BLOCK_TYPES
from shardline_shard.weights.gguf.files import open_gguf
from shardline_shard.weights.scan import scan
from support import gguf_files, gguf_tables, oracle
from support.cases import gguf_blocks
from support.shards import TOLERANCE, Shards

pytestmark = pytest.mark.parametrize("name", gguf_tables.NAMES)


def test_it_unpacks_exactly_and_runs_packed(name):
    kind, data, ops = gguf_files.TYPES[name], gguf_blocks(name, 24, 768), CpuOps(1)
    for columns in (range(768), range(301, 700)):
        expected = torch.from_numpy(gguf.dequantize(data, kind))[:, columns]
        weight = BLOCK_TYPES[kind].weight(torch.from_numpy(data), columns)
        assert torch.equal(weight.dequantize(), expected)
        x, matrix = torch.eye(len(columns)), ops.matrix([weight])
        actual = ops.record(lambda x, matrix=matrix: ops.linear(x, matrix), x)(len(x))
        assert (actual.T - expected).norm() < 1e-3 * expected.norm()


def test_a_model_under_a_split(tmp_path, name):
    path, truth = gguf_tables.llama(tmp_path, name)
    prompt = list(range(2, 60))
    for kernels, count in [("reference", 1), ("cpu", 3)]:
        result = Shards(path, kernels, count).generate(prompt, 5)
        oracle.check(truth, prompt, result, TOLERANCE[kernels])


def test_only_a_scale_that_is_not_finite_is_refused(tmp_path, name):
    def scan_blocks(blocks):
        writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
        writer.add_tensor("w", blocks, raw_dtype=kind)
        files = open_gguf(gguf_files.finish(writer))[1]
        files.data("w")
        scan(files, 1)

    kind = gguf_files.TYPES[name]
    size, scale_bytes = gguf.GGML_QUANT_SIZES[kind][1], 1 if name == "MXFP4" else 2
    blocks = np.full((2**20 // size + 9, size), 0xFF, np.uint8)  # more than one chunk
    blocks[:, :scale_bytes] = 0x11
    scan_blocks(blocks)
    blocks[-1] = 0xFF
    with pytest.raises(LoadError, match="w has values that are not finite"):
        scan_blocks(blocks)
