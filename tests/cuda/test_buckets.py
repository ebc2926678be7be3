"""The sizes that passes are padded to, and their tile tables."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardline_proto import shard_pb2 as pb
from shardline_shard.runner.cuda_inputs import Buckets, InputBuffer, Shape
from shardline_shard.runner.rows import Rows


def rows_of(lengths):
    return Rows([n for slot, length in enumerate(lengths) for n in (slot, 3, length, 1)])


def test_padding_is_at_most_a_ninth_of_a_long_pass_and_none_beyond_the_buckets():
    buckets = Buckets(pb.Allocate(slots=128, max_step_tokens=4096), 16)
    for count in range(256, 2049):
        assert count <= buckets.shape_of(rows_of([count])).rows <= count * 9 / 8
    assert buckets.shape_of(rows_of([2049])).rows == 2049


@pytest.mark.parametrize(("slots", "largest"), [(1, 1), (100, 128), (500, 512), (900, 512)])
def test_the_buckets_end_at_the_sessions_limits(slots, largest):
    buckets = Buckets(pb.Allocate(slots=slots, max_step_tokens=1000), 16)
    assert (buckets.decode[-1], buckets.tokens[-1]) == (largest, 1024)
    assert buckets.shape_of(rows_of([1] * min(slots, 512))) == Shape(largest)


@given(st.lists(st.integers(1, 70), min_size=1, max_size=6), st.sampled_from([1, 4, 16, 64]))
def test_tiles_cover_each_row_once_and_stay_within_their_sequence(lengths, tile_tokens):
    lengths[0] += 1
    buckets = Buckets(pb.Allocate(slots=6, max_step_tokens=421), tile_tokens)
    inputs = InputBuffer(buckets, [6, 0], torch.device("cpu"))
    for rows in rows_of([70] * 6), rows_of(lengths):  # nothing of the first may be left
        inputs.set_rows([rows.slots, rows.positions], rows.lengths)
        inputs.upload()
    (slots, _), tiles = inputs.of_shape(buckets.shape_of(rows))
    covered = [range(first, first + count) for first, count in tiles.tolist()]
    assert [row for tile in covered for row in tile] == list(range(sum(lengths)))
    assert all(len(tile) <= tile_tokens and len(slots[tile].unique()) <= 1 for tile in covered)
    assert all(tile.start == 0 for tile in covered if not tile)
    assert set(slots[sum(lengths) :].tolist()) <= {6}


def test_a_bucket_has_no_more_tiles_than_some_pass_needs():
    buckets = Buckets(pb.Allocate(slots=4, max_step_tokens=64), 16)
    assert buckets.shape_of(rows_of([1, 1, 1, 61])) == Shape(64, tiles=3 + 4)
