"""The rule by which routers share replicas."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from shardline_proto import shard_pb2 as pb
from shardline_router.replicas.sharing import HeldReplica, neediest, next_handover, takers

IDS = st.sampled_from("abcde")


def states(holders, ids, draining=""):
    counts = Counter(holders)
    return {
        id: pb.RouterState(id=id, num_replicas=counts[id], is_draining=id in draining) for id in ids
    }


def settle(holders, candidates, ids, draining=""):
    """Acts as the routers would, until nothing moves. Returns the holders and the handovers."""
    holders, moves = list(holders), []
    while True:
        free = [index for index, holder in enumerate(holders) if not holder]
        chosen = takers([candidates[index] for index in free], states(holders, ids, draining))
        for index, taker in zip(free, chosen, strict=True):
            holders[index] = taker
        held = [HeldReplica(*pair) for pair in zip(holders, candidates, strict=True)]
        if not (move := next_handover(held, states(holders, ids, draining))):
            return holders, moves
        assert holders[move.replica] == move.giver and holders.count(move.giver) > 1
        holders[move.replica] = None  # The giver only lets go. It cannot choose who takes it.
        moves.append(move)
        assert len(moves) <= len(holders) ** 2


@given(st.lists(IDS, max_size=12), st.sets(IDS, min_size=1))
def test_shares_become_even_in_the_fewest_moves(before, ids):
    before = [holder if holder in ids else None for holder in before]  # The others have died.
    after, moves = settle(before, [ids] * len(before), ids)
    share, extra = divmod(len(before), len(ids))
    fair = [share + 1] * extra + [share] * (len(ids) - extra)
    assert sorted(map(after.count, ids), reverse=True) == fair
    had = sorted(map(before.count, ids), reverse=True)
    assert len(moves) == sum(max(0, old - new) for old, new in zip(had, fair, strict=True))


@given(st.lists(st.tuples(IDS, st.booleans(), st.sets(IDS)), max_size=10), st.sets(IDS))
def test_a_replica_goes_only_to_a_router_that_can_use_it_and_does_not_drain(replicas, draining):
    before = [id if is_held else None for id, is_held, _ in replicas]
    candidates = [others | {id} for id, _, others in replicas]
    after, _ = settle(before, candidates, "abcde", draining)
    for old, new, able in zip(before, after, candidates, strict=True):
        willing = able - draining
        assert new in willing or new == old
        assert bool(new) == bool(old or willing)
        assert all(after.count(new) <= after.count(id) + 1 for id in willing)


@given(st.lists(IDS, max_size=10), st.permutations("abcde"))
def test_routers_agree_whatever_the_order_of_their_rosters(holders, shuffled):
    def decisions(ids):
        routers, held = states(holders, ids), [HeldReplica(id, list(ids)) for id in holders]
        return takers([list(ids)] * 3, routers), next_handover(held, routers)

    assert decisions(shuffled) == decisions("abcde")


def test_a_stranded_router_comes_before_a_standby_even_while_it_drains():
    routers = states([], "ab", draining="b")
    routers["b"].is_stranded = True
    assert neediest("ab", routers) == "b"
    assert takers([set("ab")] * 3, routers) == ["b", "a", "a"]
