"""Each race of the ticket protocol, played by hand."""

import pytest

from tests.policies.rig import Rig, node, ring
from unknot.core.recovery import (
    Abort,
    Aborted,
    Claim,
    Declined,
    Fragment,
    Granted,
    Phases,
    Probe,
    Release,
    Step,
    Verdict,
)

VERDICT = Verdict(("b", "call1"), Step("b/x", "run"), (), retryable=True)
LEASE = 5.0


def claim(rig, attempt, ticket, domain="b"):
    nodes = tuple(each for (home, _), each in rig.graph.items() if home == domain)
    return Claim(attempt, ticket, nodes, 2.0)


def abort(attempt, pin):
    return Abort(attempt, pin, (1, "a"), VERDICT, Phases(0, 0, 0))


def lose_first(*kinds):
    pending = set(kinds)

    def lose(sender, peer, message):
        lost = type(message) in pending
        pending.discard(type(message))
        return lost

    return lose


def test_three_domains_that_find_one_knot_choose_one_victim():
    rig = Rig(ring("abc", 3))
    rig.notice()
    rig.run(0.002)
    assert (len(rig.withdrawn), len(rig.seen("deadlock.broken")), rig.pins()) == (1, 1, 0)


def test_a_knot_inside_one_domain_needs_no_message():
    rig = Rig(ring("a", 5))
    rig.notice()
    rig.run(0.002)
    assert (len(rig.withdrawn), rig.sent) == (1, [])


@pytest.mark.parametrize("noticed", ["every actor", "one actor"])
def test_one_probe_serves_a_whole_domain(noticed):
    rig = Rig(ring("abc", 300))
    if noticed == "every actor":
        rig.notice()
    else:
        rig.apply("a", rig.detectors["a"].notice("actor0", 0.0, from_turn=True))
    rig.run(0.002)
    assert len(rig.withdrawn) == 1
    assert len(rig.sent) <= 60


def test_knots_that_share_no_wait_are_recovered_side_by_side():
    rig = Rig(ring("abc", 3) | ring("abc", 3, prefix="other"))
    rig.lose = lambda sender, peer, message: isinstance(message, Aborted | Release)
    rig.notice("a")
    rig.run(0.002)
    assert len(rig.withdrawn) == 2


def test_a_lost_probe_claim_and_acknowledgement_are_resent():
    rig = Rig(ring("abc", 3))
    rig.lose = lose_first(Probe, Fragment, Claim, Granted, Abort, Aborted)
    rig.notice("a")
    rig.run(0.5)
    assert (len(rig.withdrawn), rig.pins(), rig.seen("recovery.escalated")) == (1, 0, [])


def test_a_silent_domain_is_escalated_and_hides_no_other_knot():
    rig = Rig(ring("ac", 2, prefix="silent") | ring("ab", 2))
    rig.lose = lambda sender, peer, message: peer == "c"
    rig.notice("a")
    rig.run(0.1)
    assert rig.withdrawn == [("b", "call1")]
    rig.run(10)
    (escalated,) = rig.seen("recovery.escalated")
    assert "no answer from c" in escalated.reason
    assert len(rig.withdrawn) == 1
    rig.lose = lambda *_: False
    rig.run(3)
    assert len(rig.withdrawn) == 2


def test_unanswered_claims_are_released_and_escalated_and_nothing_is_aborted():
    rig = Rig(ring("abc", 3))
    rig.lose = lambda sender, peer, message: peer == "c" and isinstance(message, Claim)
    rig.notice("a")
    rig.run(2.003)
    assert [event.reason for event in rig.seen("recovery.escalated")] == ["no answer from c"]
    assert (rig.count(Abort), rig.pins()) == (0, 0)


def test_a_claim_on_a_wait_that_stopped_and_began_again_is_stale():
    rig = Rig(ring("ab", 2))
    rig.graph["b", "turn1"] = node("turn1", "turn", "a/call0", epoch=7)
    quoted = claim(rig, 1, (1, "a"))
    rig.graph["b", "turn1"] = node("turn1", "turn", "a/call0", epoch=8)
    assert rig.give("a", "b", quoted) == [Declined(1, "stale")]


def test_a_claim_stands_while_its_turn_makes_other_calls():
    rig = Rig(ring("ab", 2))
    quoted = claim(rig, 1, (1, "a"))
    rig.graph["b", "turn1"] = node("turn1", "turn", "a/call0", "c/other")
    assert [type(answer) for answer in rig.give("a", "b", quoted)] == [Granted]


def test_the_younger_is_outranked_and_the_older_waits():
    rig = Rig(ring("ab", 2))
    (granted,) = rig.give("a", "b", claim(rig, 1, (5, "a")))
    assert rig.give("c", "b", claim(rig, 2, (6, "c"))) == [Declined(2, "outranked")]
    assert rig.give("c", "b", claim(rig, 3, (4, "c"))) == []
    (handed_on,) = rig.give("a", "b", Release(1, granted.pin, None))
    assert (type(handed_on), handed_on.id) == (Granted, 3)
    assert handed_on.pin != granted.pin


def test_the_outranked_keeps_its_ticket():
    rig = Rig(ring("ab", 2))
    rig.give("c", "b", claim(rig, 1, (0, "c")))
    rig.in_flight.clear()
    rig.notice("a")
    rig.run(1)
    tickets = [message.ticket for _, _, message in rig.sent if isinstance(message, Claim)]
    assert len(tickets) > 1
    assert set(tickets) == {(1, "a")}
    rig.run(LEASE)
    assert len(rig.withdrawn) == 1


def test_a_grant_for_an_abandoned_attempt_is_released():
    assert Rig({}).give("b", "a", Granted(99, "pin")) == [Release(99, "pin", None)]


def test_a_late_copy_of_a_grant_does_not_unpin_after_an_abort():
    rig = Rig(ring("abc", 3))
    rig.lose = lambda sender, peer, message: isinstance(message, Release)
    rig.notice("a")
    rig.run(0.002)
    grants = [sent for sent in rig.sent if isinstance(sent[2], Granted)]
    assert [rig.give(*grant) for grant in grants] == [[], []]


@pytest.mark.parametrize("fault", ["no pin", "another's pin", "started", "too late"])
def test_an_abort_needs_its_pin_and_a_call_that_is_still_queued(fault):
    rig = Rig(ring("ab", 2))
    (granted,) = rig.give("a", "b", claim(rig, 1, (1, "a")))
    if fault == "started":
        rig.graph["b", "call1"] = node("call1", "turn")
    rig.now = 2.5 if fault == "too late" else 0.0
    sender = "c" if fault == "another's pin" else "a"
    pin = "" if fault == "no pin" else granted.pin
    assert rig.give(sender, "b", abort(1, pin)) == [Aborted(1, withdrawn=False)]
    assert rig.withdrawn == []


def test_an_abort_is_idempotent():
    rig = Rig(ring("ab", 2))
    (granted,) = rig.give("a", "b", claim(rig, 1, (1, "a")))
    rig.in_flight.clear()
    for _ in range(2):
        rig.give("a", "b", abort(1, granted.pin))
        rig.give("a", "b", abort(1, granted.pin))  # while it is being checked, or afterwards
        rig.run(0)
    answers = [message for _, _, message in rig.sent if isinstance(message, Aborted)]
    assert (answers, rig.withdrawn) == ([Aborted(1, withdrawn=True)] * 3, [("b", "call1")])


def test_the_caller_has_its_error_before_it_is_unpinned():
    rig = Rig(ring("ab", 2))
    rig.notice("b")
    rig.run(0.002)
    assert (rig.told, rig.pins()) == ([("a", ("b", "call1"), 1)], 0)


def test_a_caller_stays_pinned_until_the_domain_that_it_called_has_told_it():
    rig = Rig(ring("ab", 2))
    rig.work_lane_is_open = False
    rig.notice("a")
    rig.run(1)
    assert (rig.withdrawn, rig.told, rig.pins("a")) == ([("b", "call1")], [], 1)
    rig.work_lane_is_open = True
    rig.run(0)
    assert rig.pins() == 0


def test_after_an_unacknowledged_abort_the_lease_lapses():
    rig = Rig(ring("ab", 2))
    rig.lose = lambda sender, peer, message: isinstance(message, Aborted)
    rig.notice("a")
    rig.run(LEASE - 0.1)
    assert (len(rig.withdrawn), rig.count(Release), rig.pins()) == (1, 0, 2)
    rig.run(0.2)
    assert rig.pins() == 0


def test_a_slow_round_trip_raises_an_alarm_and_lengthens_the_timeout():
    rig = Rig({})
    rig.now = 10.0
    rig.give("b", "a", Fragment(1, 1, (), stamp=9.0))
    (slow,) = rig.events
    assert (slow.kind, slow.round_trip, slow.timeout) == ("recovery.slow", 1.0, 4.0)


def test_a_domain_in_detect_mode_lets_nobody_abort_its_calls():
    rig = Rig(ring("ab", 2), mode="detect")
    assert rig.give("a", "b", claim(rig, 1, (1, "a"))) == [Declined(1, "refused")]


def test_a_long_healthy_wait_is_probed_with_back_off():
    graph = ring("ab", 2)
    graph["b", "turn1"] = node("turn1", "turn")
    rig = Rig(graph)
    rig.notice("a")
    rig.run(10)
    assert 20 <= rig.count(Probe) <= 30
    assert rig.events == []
