import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.policies.rig import node, ring
from unknot.core.recovery import PRESUMED
from unknot.policies.recovery.graph import find_knots, reduce, split
from unknot.policies.recovery.victim import choose_victim


def graph_of(*nodes):
    return {("a", each.key): each for each in nodes}


def keys(knot):
    return {key for _, key in knot.nodes}


def test_a_cycle_through_a_pool_with_a_way_out_is_no_knot():
    graph = graph_of(
        node("pool", "slots", "a/stuck", "a/busy"),
        node("stuck", "turn", "a/call"),
        node("busy", "turn"),
        node("call", "queued", "a/pool"),
    )
    assert find_knots(graph) == []


def test_an_unknown_call_counts_as_able_to_finish():
    graph = ring("ab", 2)
    del graph["b", "call1"]
    assert find_knots(graph) == []


def test_what_waits_behind_a_knot_stands_but_is_not_in_it():
    graph = ring("a", 2) | graph_of(node("behind", "queued", "a/actor0"))
    (knot,) = find_knots(graph)
    assert ("a", "behind") in reduce(graph, presumed=False)
    assert "behind" not in keys(knot)


def test_certain_waits_are_reduced_first():
    """A presumed wait that leads out of a certain knot must not hide it."""
    graph = ring("a", 2) | ring("a", 2, prefix="p")
    graph["a", "pturn0"] = node("pturn0", "turn", "a/pcall1", epoch=PRESUMED)
    edges = (*graph["a", "turn0"].edges, node("", "turn", "a/pcall0", epoch=PRESUMED).edges[0])
    graph["a", "turn0"] = type(graph["a", "turn0"])("turn0", "turn", edges)
    assert [(knot.certain, min(keys(knot))) for knot in find_knots(graph)] == [
        (True, "actor0"),
        (False, "pactor0"),
    ]


def test_a_long_ring_needs_no_recursion():
    (knot,) = find_knots(ring("abc", 5000))
    assert len(choose_victim(knot).verdict.cycle) == 5000


@pytest.mark.parametrize(("priority", "victims"), [(5, {"left", "right"}), (-5, {"back"})])
def test_a_victim_that_dissolves_the_knot_is_preferred_only_within_its_rank(priority, victims):
    graph = graph_of(
        node("A", "slots", "a/turnA"),
        node("turnA", "turn", "a/left", "a/right"),
        node("left", "queued", "a/B", priority=-5),
        node("right", "queued", "a/B", priority=-5),
        node("B", "slots", "a/turnB"),
        node("turnB", "turn", "a/back"),
        node("back", "queued", "a/A", priority=priority),
    )
    (knot,) = find_knots(graph)
    assert choose_victim(knot).verdict.victim[1] in victims


def test_of_two_chains_from_one_domain_the_later_is_younger_whatever_was_read():
    graph = ring("a", 2)
    graph["a", "call0"] = node("call0", "queued", "a/actor0", chain=("x", 1), chain_age=0.001)
    graph["a", "call1"] = node("call1", "queued", "a/actor1", chain=("x", 2), chain_age=0.004)
    assert choose_victim(find_knots(graph)[0]).verdict.victim == ("a", "call1")


def test_when_a_chain_began_counts_for_more_than_the_age_that_was_read():
    graph = ring("a", 2)
    graph["a", "call0"] = node("call0", "queued", "a/actor0", chain=("x", 1), chain_age=1, began=7)
    graph["a", "call1"] = node("call1", "queued", "a/actor1", chain=("y", 1), chain_age=2, began=8)
    assert choose_victim(find_knots(graph)[0]).verdict.victim == ("a", "call1")


def _two_chains(*readings):
    """The older chain holds actor 0. A reading is a node's key, and a date and age in seconds."""
    graph = ring("a", 2)
    for key, began, age in readings:
        chain = ("older" if key in ("turn0", "call1") else "younger", 1)
        facts = {"chain": chain, "began": round(began * 1e6), "chain_age": age}
        graph["a", key] = replace(graph["a", key], **facts)
    return find_knots(graph)[0]


def test_a_call_that_was_long_on_its_way_is_as_old_as_its_caller():
    knot = _two_chains(("turn0", 0, 50), ("call1", 40, 10), ("turn1", 1, 49), ("call0", 1, 49))
    assert choose_victim(knot).verdict.victim == ("a", "call0")


def test_ages_decide_where_a_clock_is_far_off():
    knot = _two_chains(("call1", 3600, 2), ("call0", 1, 1))
    assert choose_victim(knot).verdict.victim == ("a", "call0")


def test_a_knot_that_also_waits_on_another_does_not_wait_for_it_to_be_broken():
    graph = ring("a", 2) | ring("a", 2, prefix="p")
    graph["a", "turn0"] = node("turn0", "turn", "a/call1", "a/pcall0")
    assert sorted(min(keys(knot)) for knot in find_knots(graph)) == ["actor0", "pactor0"]


def test_a_cycle_that_is_stuck_only_behind_another_knot_is_no_knot():
    graph = ring("a", 2) | ring("a", 2, prefix="p") | graph_of(node("behind", "turn", "a/pcall0"))
    graph["a", "actor0"] = node("actor0", "slots", "a/turn0", "a/behind")
    assert [min(keys(knot)) for knot in find_knots(graph)] == ["pactor0"]


def test_a_large_knot_is_split_into_knots_that_share_no_wait():
    graph = {}
    for i in range(200):  # each turn calls both its neighbours
        calls = {f"call{i}-{j}": j for j in (i - 1, i + 1) if 0 <= j < 200}
        graph |= graph_of(
            node(f"actor{i}", "slots", f"a/turn{i}"),
            node(f"turn{i}", "turn", *(f"a/{call}" for call in calls)),
            *(node(call, "queued", f"a/actor{j}") for call, j in calls.items()),
        )
    (whole,) = find_knots(graph)
    parts = split(whole)
    assert len(parts) >= 5
    assert sum(len(part.nodes) for part in parts) == len(set().union(*map(keys, parts)))
    assert all(reduce(part.nodes, presumed=False) == part.nodes for part in parts)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.tuples(st.booleans(), st.sets(st.integers(0, 8), max_size=3)), max_size=8))
def test_reduction_agrees_with_striking_out_one_at_a_time(rows):
    graph = graph_of(
        *(
            node(str(index), "slots" if any_of else "turn", *(f"a/{target}" for target in targets))
            for index, (any_of, targets) in enumerate(rows)
        )
    )
    stuck = set(range(len(rows)))
    for _ in rows:
        for index, (any_of, targets) in enumerate(rows):
            if not targets & stuck or (any_of and targets - stuck):
                stuck.discard(index)
    assert {int(key) for _, key in reduce(graph, presumed=False)} == stuck
    assert bool(find_knots(graph)) == bool(stuck)
