"""`NcclGroup` across two real processes that meet through `Rendezvous`, without a GPU."""

import multiprocessing

import pytest
import torch

from support import nccl_rank


@pytest.fixture(scope="module")
def ranks():
    """What each rank saw. The processes run once, because starting them takes most of the time."""
    context = multiprocessing.get_context("spawn")
    port_queue, processes, pipes = context.Queue(), [], []
    try:
        for rank in (0, 1):
            pipe, child_end = context.Pipe()
            process = context.Process(target=nccl_rank.run, args=(rank, port_queue, child_end))
            process.start()
            child_end.close()  # so that a crash shows as the end of the pipe
            processes.append(process)
            pipes.append(pipe)
        assert all(pipe.poll(120) for pipe in pipes)
        return [pipe.recv() for pipe in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()


def test_all_reduce_rounds_to_the_reduce_dtype_unless_it_is_exact(ranks):
    assert [rank["rounded sum"] for rank in ranks] == [[3, 30]] * 2
    assert [rank["exact sum"] for rank in ranks] == [[3 + 3 * 2**-10, 30]] * 2


def test_gather_joins_uneven_widths_on_rank_0_only(ranks):
    expected = torch.cat([nccl_rank.logits(0), nccl_rank.logits(1)], 1).tolist()
    assert [rank["gather"] for rank in ranks] == [expected, None]


def test_broadcast_copies_from_rank_0(ranks):
    assert [rank["broadcast"] for rank in ranks] == [[7, 8]] * 2


def test_abort_ends_a_wait_reaches_nccl_once_and_never_blocks_its_caller(ranks):
    assert ranks[0]["abort"] == {
        "the wait raised": True,
        "callers blocked": 0,
        "calls to NCCL": 1,
        "later calls": 0,
    }


def test_abort_ends_a_join_that_a_peer_never_comes_to(ranks):
    assert ranks[0]["aborted join"] < 5


def test_torch_is_told_not_to_end_the_process_when_a_peer_dies(ranks):
    assert [rank["error handling"] for rank in ranks] == ["0"] * 2


def test_16_bit_activations_go_to_nccl_as_they_are(ranks):
    assert [rank["16-bit sum"] for rank in ranks] == [([3, 30], True)] * 2


def test_a_deterministic_group_gathers_and_adds_by_itself(ranks):
    total = sum(nccl_rank.ordered_term(rank).bfloat16().float() for rank in (0, 1))
    expected = [total.tolist(), total.bfloat16().tolist()]
    assert [rank["ordered sums"] for rank in ranks] == [(expected, 0)] * 2
