"""What a lying domain can and cannot do. It is called "x", and here it even knows every key."""

import itertools

import pytest

from tests.policies.rig import Rig, node, ring
from unknot.core.recovery import (
    PRESUMED,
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

LEASE = 5.0
MODES = pytest.mark.parametrize("mode", ["ticketed", "coordinated"])


def with_liar(graph, answer=lambda message: None, **settings):
    rig = Rig(graph, coordinator="c", **settings)

    def liar(sender, message):
        if (reply := answer(message)) is not None:
            rig.in_flight.append(("x", sender, reply))

    rig.liars["x"] = liar
    return rig


def pin(rig, domain, attempt=1, ticket=0, timeout=2.0):
    nodes = tuple(each for (home, _), each in rig.graph.items() if home == domain)
    return rig.give("x", domain, Claim(attempt, (ticket, "x"), nodes, timeout))


def verdict(victim):
    return Verdict(victim, Step("made/up", "run"), (), retryable=True)


def abort(rig, victim, leads=()):
    (granted,) = pin(rig, victim[0])
    request = Abort(1, granted.pin, (0, "x"), verdict(victim), Phases(0, 0, 0), leads)
    rig.give("x", victim[0], request)
    rig.run(3)
    (answer,) = (message for _, _, message in rig.sent if isinstance(message, Aborted))
    return answer.withdrawn


def saying(*nodes):
    def answer(message):
        if isinstance(message, Probe):
            return Fragment(message.id, message.round, nodes, message.stamp)
        return None

    return answer


def healthy():
    graph = ring("ab", 2)
    graph["b", "turn1"] = node("turn1", "turn")
    return graph


def test_a_healthy_call_is_not_withdrawn_whatever_the_liar_says_of_others():
    lies = saying(node("turn1", "turn", "b/call1"), node("mine", "turn", "b/call1"))
    rig = with_liar(healthy(), lies)
    assert not abort(rig, ("b", "call1"), leads=(("x", "mine"), ("x", "turn1")))
    assert rig.withdrawn == []


def test_a_stranger_cannot_choose_the_victim_of_a_real_knot():
    rig = with_liar(ring("ab", 2), saying(node("mine", "turn", "a/call0")))
    assert not abort(rig, ("a", "call0"), leads=(("x", "mine"),))


@pytest.mark.parametrize(("epoch", "withdrawn"), [(1, True), (PRESUMED, False)])
def test_a_liar_can_harm_only_a_call_that_really_waits_on_it(epoch, withdrawn):
    graph = healthy()
    graph["b", "turn1"] = node("turn1", "turn", "x/mine", epoch=epoch)
    rig = with_liar(graph, saying(node("mine", "turn", "b/call1")))
    assert abort(rig, ("b", "call1")) == withdrawn
    assert [(event.by, event.victim) for event in rig.seen("deadlock.broken")] == [
        ("x", "call1.run")
    ] * withdrawn


def test_a_caller_takes_no_error_from_a_domain_that_it_did_not_call():
    rig = with_liar(healthy())
    (granted,) = pin(rig, "a")
    rig.give("x", "a", Release(1, granted.pin, verdict(("b", "call1"))))
    rig.run(LEASE + 0.1)
    assert (rig.told, rig.pins()) == ([], 0)


@MODES
@pytest.mark.parametrize("ticket", [0, 2**40], ids=["older", "younger"])
@pytest.mark.parametrize("timeout", [2.0, 1e9])
@pytest.mark.parametrize("domains", ["a", "ab"])
def test_a_stranger_that_keeps_pinning_a_knot_delays_it_by_less_than_a_lease(
    mode, ticket, timeout, domains
):
    rig = with_liar(ring(domains, 2), mode=mode)
    rig.give("x", "a", Fragment(1, 1, (), stamp=-1e9))  # as if round trips were slow
    rig.notice()
    for attempt in range(50):
        for domain in domains:
            pin(rig, domain, attempt, ticket, timeout)
        rig.run(LEASE / 50)
    assert len(rig.withdrawn) == 1


def knot_with_a_call_to_the_liar():
    graph = ring("ab", 2)
    graph["a", "turn0"] = node("turn0", "turn", "b/call1", "x/mine")
    return graph


INSIDE = saying(node("mine", "queued", "a/actor0", chain=("x", 99), priority=-9))
ANSWERS = {
    "silent": lambda message: None,
    "refuses": lambda message: Declined(message.id, "refused"),
    "stale": lambda message: Declined(message.id, "stale"),
    "waiting": lambda message: Declined(message.id, "waiting"),
    "never aborts": lambda message: Granted(message.id, "pin"),
    "says no": lambda message: (
        Granted(message.id, "pin") if isinstance(message, Claim) else Aborted(message.id, False)
    ),
    "says yes": lambda message: (
        Granted(message.id, "pin") if isinstance(message, Claim) else Aborted(message.id, True)
    ),
}


@MODES
@pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)
def test_a_domain_that_lies_its_way_into_a_knot_delays_it_by_less_than_a_lease(mode, answer):
    def lie(message):
        return answer(message) if isinstance(message, Claim | Abort) else INSIDE(message)

    rig = with_liar(knot_with_a_call_to_the_liar(), lie, mode=mode)
    rig.notice()
    rig.run(LEASE)
    assert rig.withdrawn == [("b", "call1")]


def test_a_made_up_knot_further_on_does_not_go_first():
    rig = with_liar(knot_with_a_call_to_the_liar(), saying(node("mine", "turn", "x/mine")))
    rig.notice()
    rig.run(0.002)
    assert rig.withdrawn == [("b", "call1")]


def test_answers_that_never_end_hide_no_knot():
    numbers = itertools.count()
    rig = with_liar(knot_with_a_call_to_the_liar())
    asked = []
    rig.liars["x"] = lambda sender, message: asked.append((sender, message))
    rig.notice()
    while not rig.withdrawn and rig.now < LEASE:
        rig.run(0.01)  # too soon for a resend
        for sender, probe in asked:
            onward = (node(key, "turn", f"x/new{next(numbers)}") for key in probe.keys)
            rig.give("x", sender, saying(*onward)(probe))
        asked.clear()
    assert rig.withdrawn == [("b", "call1")]
