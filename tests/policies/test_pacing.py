"""Probes and resends that would add load and find nothing new are left out, but never for good."""

import pytest

from tests.policies.rig import Rig, ring
from unknot.core.recovery import Abort, Claim, Fragment, Probe


def test_a_knot_that_a_ticket_holds_is_only_scanned():
    rig = Rig(ring("abc", 3))
    rig.lose = lambda sender, peer, message: isinstance(message, Abort)
    rig.notice()
    rig.run(0.002)
    probes = rig.count(Probe)
    assert (rig.pins(), rig.withdrawn) == (3, [])
    rig.run(0.4)
    assert rig.count(Probe) == probes


def test_a_knot_is_probed_once_a_vanished_holders_pin_lapses():
    rig = Rig(ring("ab", 2))
    nodes = tuple(each for (domain, _), each in rig.graph.items() if domain == "b")
    rig.give("a", "b", Claim(1, (0, "a"), nodes, 2.0))
    rig.in_flight.clear()
    rig.notice("b")
    rig.run(4.9)
    assert rig.withdrawn == []
    rig.run(0.7)
    assert len(rig.withdrawn) == 1


def test_a_late_timer_puts_off_a_resend_only_once():
    rig = Rig(ring("ab", 2), scan_interval=5.0)
    rig.lose = lambda sender, peer, message: isinstance(message, Fragment)
    rig.notice("a")
    rig.run(0.002)
    detector, sent = rig.detectors["a"], []
    for _ in range(4):
        rig.now = detector.next_tick() + 0.01
        rig.apply("a", detector.tick(rig.now))
        sent.append(rig.count(Probe))
    assert sent == [1, 2, 2, 3]


def messages_for_a_ring(size, prefix):
    domains = [f"{prefix}{number}" for number in range(size)]
    rig = Rig(ring(domains, size), domains)
    rig.notice()
    rig.run(0.1)
    assert len(rig.withdrawn) == 1
    return len(rig.sent)


@pytest.mark.parametrize("prefix", ["d", "domain-", "site"])
def test_the_domains_of_a_long_ring_do_not_each_walk_all_of_it(prefix):
    assert messages_for_a_ring(100, prefix) <= 20 * messages_for_a_ring(10, prefix)


@pytest.mark.parametrize("closing", range(0, 12, 3))
def test_a_search_that_is_handed_over_is_taken_up_at_once(closing):
    domains = [f"d{number}" for number in range(12)]
    graph = ring(domains, 12)
    last = graph.pop((f"d{closing}", f"call{closing}"))
    rig = Rig(graph, domains)
    rig.notice()
    rig.run(1.1)
    graph[f"d{closing}", last.key] = last
    rig.notice(f"d{closing}")
    rig.run(0.02)
    assert len(rig.withdrawn) == 1
