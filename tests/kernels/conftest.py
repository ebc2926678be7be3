import pytest

from shardline_shard.ops.cpu import CpuOps
from support.shards import INSTRUCTION_SETS


@pytest.fixture(params=INSTRUCTION_SETS, scope="module")
def cpu(request):
    """The CPU back end, once for each instruction set that the processor has."""
    return CpuOps(threads=3, isa=request.param)
