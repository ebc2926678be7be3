from itertools import pairwise
from typing import NamedTuple

from hypothesis import given
from hypothesis import strategies as st

from shardline_router.scheduling.residency import AdapterResidency


class Adapter(NamedTuple):
    id: str
    num_values: int


ADAPTERS = [Adapter(str(i), num_values) for i, num_values in enumerate([1, 2, 2, 3, 4, 5])]
blends = st.lists(st.sampled_from(ADAPTERS), min_size=1, max_size=3, unique=True)


@given(
    st.lists(
        blends.filter(lambda blend: sum(a.num_values for a in blend) <= 9) | st.integers(0, 9),
        max_size=60,
    )
)
def test_what_is_in_use_is_never_overwritten_and_an_idle_device_takes_any_blend(actions):
    residency, running, memory, by_index = AdapterResidency(9, 3), [], [None] * 9, {}
    for action in actions:
        if isinstance(action, int):
            if running:
                residency.release(running.pop(action % len(running)))
        elif (moved := residency.acquire(action)) is None:
            assert running
        else:
            running.append(action)
            for id in moved:
                adapter_index, start, end = residency.placements[id]
                memory[start:end], by_index[adapter_index] = [id] * (end - start), id
        for adapter in {adapter for blend in running for adapter in blend}:
            adapter_index, start, end = residency.placements[adapter.id]
            assert (
                memory[start:end] == [adapter.id] * adapter.num_values
                and by_index[adapter_index] == adapter.id
            )
        placements = sorted(residency.placements.values(), key=lambda placement: placement.start)
        assert len(memory) == 9 and all(a.end <= b.start for a, b in pairwise(placements))


def test_the_least_recently_used_goes_first():
    residency, (a, b, c) = AdapterResidency(5, 8), [Adapter(name, 2) for name in "abc"]
    for adapter, moved in [(a, ["a"]), (b, ["b"]), (a, []), (c, ["c"]), (a, []), (b, ["b"])]:
        assert residency.acquire([adapter]) == moved
        residency.release([adapter])
