"""How tenants divide the store of responses."""

from hypothesis import given
from hypothesis import strategies as st

from shardline_router.api.responses.store import StoredResponse, TenantStores

CAPACITY, NAMES = 30_000, "abc"


@given(st.lists(st.tuples(st.sampled_from(NAMES), st.integers(0, CAPACITY)), max_size=40))
def test_a_tenant_within_an_equal_share_loses_nothing(additions):
    tenants = TenantStores(CAPACITY)
    stores, share = {name: tenants.of(name) for name in NAMES}, CAPACITY // len(NAMES)
    for number, (name, size) in enumerate(additions):
        response = StoredResponse(str(number), None, bytes(size), [], 0)
        held = {other: store.used for other, store in stores.items()}
        if stores[name].add(response, []):
            assert stores[name].read(response.id, "id") == response.body
            held[name] += response.size
        else:
            assert response.size > share
        assert sum(store.used for store in stores.values()) <= CAPACITY
        assert all(stores[other].used == used for other, used in held.items() if used <= share)


def test_a_name_that_is_removed_loses_its_responses():
    tenants = TenantStores(CAPACITY)
    for name in NAMES:
        tenants.of(name).add(StoredResponse("id", None, b"", [], 0), [])
    tenants.keep_only({"a"})
    assert [bool(tenants.of(name).used) for name in NAMES] == [True, False, False]
