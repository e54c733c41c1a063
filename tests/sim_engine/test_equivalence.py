import networkx as nx
import numpy as np
import pytest

from sim_engine.equivalence import compact_unions


def test_a_chain_given_in_both_directions():
    plan = compact_unions([pair for i in range(1024) for pair in ((i, i + 1), (i + 1, i))])
    assert plan.canonical_pairs == tuple((i, i + 1) for i in range(1024))
    assert (plan.duplicate_pair_count, plan.ignored_self_pair_count) == (1024, 0)
    assert plan.affected == tuple(range(1025))
    assert plan.rewrites == dict.fromkeys(range(1, 1025), 0)


def test_self_pairs_are_counted_and_affect_nothing():
    plan = compact_unions(iter([(3, 3), (3, 3), (9, 7)]))
    assert (plan.ignored_self_pair_count, plan.duplicate_pair_count) == (2, 0)
    assert (plan.canonical_pairs, plan.affected, plan.rewrites) == (((7, 9),), (7, 9), {9: 7})
    assert compact_unions([]).rewrites == {}


@pytest.mark.parametrize("seed", range(5))
def test_classes_are_the_connected_components(seed):
    pairs = np.random.default_rng(seed).integers(0, 300, (200, 2)).tolist()
    components = nx.connected_components(nx.Graph(pairs))
    plan = compact_unions(pairs)
    assert plan.rewrites == {x: min(part) for part in components for x in part if x != min(part)}
    assert plan == compact_unions([pair[::-1] for pair in reversed(pairs)])


def test_a_million_pairs_need_no_recursion():
    plan = compact_unions((i, i - 1) for i in range(1_000_000, 0, -1))
    assert len(plan.rewrites) == 1_000_000 and set(plan.rewrites.values()) == {0}
