"""How the scheduler treats the tiles of images. The fake shard checks all that a step reads."""

import pytest

from support.fake_shard import BLOCK
from support.rig import Rig, tile_at

PROMPT = [1] * 30


def rig_for_images(**settings):
    return Rig(**{"blocks": 200, "budget": 32, "image_cache_tokens": 200} | settings)


def test_blocks_match_only_up_to_the_first_tile_that_differs():
    rig = rig_for_images()
    sequences = []
    for colours in [(0, 0), (1, 0), (0, 1), (0, 0)]:
        tiles = [tile_at(9, 6, colours[0]), tile_at(18, 6, colours[1])]
        sequences.append(rig.add(PROMPT, 2, tiles=tiles))
        rig.drain()
    assert [s.initial_hit_tokens // BLOCK for s in sequences] == [0, 2, 4, 7]
    assert rig.counts["encoded"] == 2


def test_an_encoding_is_reused_at_another_position_until_it_is_evicted():
    rig = rig_for_images(image_cache_tokens=12)
    encoded = []
    for start, colour in enumerate([0, 1, 0, 2, 0, 1]):
        rig.add(PROMPT, 1, tiles=[tile_at(start, 6, colour)])
        rig.drain()
        encoded.append(rig.counts["encoded"])
    assert encoded == [1, 2, 2, 3, 3, 4]


@pytest.mark.parametrize(("sees_ahead", "hit"), [(False, 16), (True, 4)])
def test_a_hit_does_not_end_in_a_tile_that_sees_ahead(sees_ahead, hit):
    rig = rig_for_images(tiles_see_ahead=sees_ahead)
    for last in (2, 3):
        sequence = rig.add([1] * 18 + [last] * 4, 1, tiles=[tile_at(5, 13, 0)])
        rig.drain()
    assert sequence.initial_hit_tokens == hit


@pytest.mark.parametrize("sees_ahead", [False, True])
def test_a_stream_gets_a_token_for_each_tile_of_a_large_image(sees_ahead):
    rig = rig_for_images(
        budget=256, step_seconds=0.05, tiles_see_ahead=sees_ahead, image_cache_tokens=400
    )
    stream = rig.add([1, 2], 100)
    rig.send()
    rig.receive()
    image = rig.add([1] * 360, 1, tiles=[tile_at(1 + 21 * at, 20, at) for at in range(17)])
    while not image.owner.ended:
        step = rig.send()
        assert len(step.new_tiles) <= 1 and step.chunks[0].sequence is stream
        rig.receive(seconds=0.5 if step.new_tiles else None)
    assert rig.counts["encoded"] == 17


def test_a_fast_tower_gets_several_tiles_in_a_step():
    rig = rig_for_images(budget=256, step_seconds=0.05)
    rig.add([1] * 60, 1, tiles=[tile_at(5 * at, 5, at) for at in range(12)])
    assert len(rig.send().new_tiles) == 1  # Nothing is known about its speed yet.
    rig.receive(seconds=0.01)
    assert len(rig.send().new_tiles) == 11
