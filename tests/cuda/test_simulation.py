"""The simulated GPU catches the mistakes that it is there to catch."""

import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.usefixtures("simulated")


@triton.jit
def _multiply_add(x, y, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    a, b = tl.load(x + at), tl.load(y + at)
    tl.store(out + at, tl.where(a < b, a * b + a, 1.5))


def test_new_tensors_hold_nan():
    assert torch.empty(5, device="cuda").isnan().all()


def test_devices_do_not_mix():
    x = torch.ones(4, device="cuda:1")
    for other in torch.ones(4), torch.ones(4, device="cuda:0"):
        with pytest.raises(RuntimeError, match="same device"):
            x + other
    with pytest.raises(ValueError, match="cannot be accessed from cuda:0"):
        _multiply_add[(1,)](x, x, x, 4)


def test_a_download_arrives_at_the_wait_for_it():
    x, done = torch.ones(2, device="cuda"), torch.cuda.Event()
    first = x.to("cpu", non_blocking=True)
    done.record()
    second = x.add_(1).to("cpu", non_blocking=True)
    assert first.isnan().all()
    done.synchronize()
    assert first.tolist() == [1, 1] and second.isnan().all()


def test_an_uploads_source_must_not_change():
    source = torch.ones(2).pin_memory()
    source.to("cuda", non_blocking=True)
    source += 1
    with pytest.raises(RuntimeError, match="changed before the GPU had read it"):
        torch.cuda.synchronize()


def test_a_graph_runs_only_when_replayed_and_on_the_same_addresses():
    x, step = torch.zeros(2, device="cuda"), torch.ones(2, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = x.add_(step) * 2
    assert x.tolist() == [0, 0]
    graph.replay()
    graph.replay()
    assert y.tolist() == [4, 4]
    del step
    graph.replay()
    assert y.isnan().all()
    torch.cuda.empty_cache()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graph.replay()


def test_graphs_that_share_a_pool_overwrite_each_others_outputs():
    x, pool = torch.ones(2, device="cuda"), torch.cuda.graph_pool_handle()
    with torch.cuda.graph(first := torch.cuda.CUDAGraph(), pool):
        x.copy_(x * 1)
    with torch.cuda.graph(second := torch.cuda.CUDAGraph(), pool):
        y = x * 7
    second.replay()
    first.replay()
    assert y.tolist() == [1, 1]


@pytest.mark.parametrize(
    "mistake",
    [lambda x: x.tolist(), torch.nonzero, lambda x: x[x > 0], lambda x: x.copy_(torch.ones(2))],
)
def test_a_capture_may_not_wait_for_the_device(mistake):
    x = torch.ones(2, device="cuda")
    with (
        pytest.raises(RuntimeError, match="previous error"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        mistake(x)


def test_freed_memory_stays_reserved_until_the_cache_is_emptied():
    before = torch.cuda.mem_get_info()[0]
    torch.empty(1 << 20, dtype=torch.uint8, device="cuda")
    assert torch.cuda.mem_get_info()[0] == before - (1 << 20)
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] == before


def test_bfloat16_has_torchs_bits():
    x, y = torch.randn(2, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()
    out = torch.empty_like(x, device="cuda")
    _multiply_add[(1,)](x.cuda(), y.cuda(), out, 1024)
    assert torch.equal(out.cpu(), torch.where(x < y, x * y + x, 1.5))
