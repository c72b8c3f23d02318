"""Probes and resends that would add load and find nothing new are left out, but never for good."""

from tests.policies.rig import Rig, ring
from unknot.transport.recovery import Abort, Claim, Fragment, Probe


def test_nobody_probes_a_knot_that_a_ticket_holds():
    rig = Rig(ring("abc", 3))
    rig.lose = lambda sender, peer, message: isinstance(message, Abort)
    rig.notice()
    rig.run(0.002)
    probes = rig.count(Probe)
    assert (rig.pins(), rig.withdrawn) == (3, [])
    rig.run(1.5)
    assert rig.count(Probe) == probes


def test_a_knot_is_probed_once_a_vanished_holders_pin_lapses():
    rig = Rig(ring("b", 2))
    rig.give("a", "b", Claim(1, (1, "a"), tuple(rig.graph.values()), 2.0))
    rig.in_flight.clear()
    rig.notice()
    rig.run(4.9)
    assert rig.withdrawn == []
    rig.run(0.7)
    assert len(rig.withdrawn) == 1


def test_a_late_timer_puts_off_a_resend_only_once():
    rig = Rig(ring("ab", 2))
    rig.lose = lambda sender, peer, message: isinstance(message, Fragment)
    rig.notice("a")
    rig.run(0.002)
    detector, sent = rig.detectors["a"], []
    for _ in range(4):
        rig.now = detector.next_tick() + 0.01
        rig.apply("a", detector.tick(rig.now))
        sent.append(rig.count(Probe))
    assert sent == [1, 2, 2, 3]
