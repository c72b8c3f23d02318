"""Thousands of knots at once are broken a batch at a time, so recovery does not choke itself."""

import pytest

from benchmarks.rings import come_to_rest, spawn_rings
from tests.policies.rig import Rig, node, ring
from unknot import Recovery
from unknot.core.recovery import Claim, Probe
from unknot.policies.recovery import backlog, probe
from unknot.policies.recovery.cases import Phase
from unknot.testing import Faults, simulate


def rings(count, domains="abc", prefix="r"):
    graphs = (ring(domains, len(domains), f"{prefix}{number}-") for number in range(count))
    return {name: each for graph in graphs for name, each in graph.items()}


def run_on_a_slow_machine(rig, until, seconds_per_message):
    while rig.now < until:
        if rig.in_flight:
            rig.now += seconds_per_message
            rig.give(*rig.in_flight.popleft())
        else:
            rig.now += 0.01
        while rig.errors:
            rig.tell_caller(rig.errors.popleft())
        for domain, detector in rig.detectors.items():
            rig.apply(domain, detector.tick(rig.now))


@pytest.mark.parametrize(("most_attempts", "all_broken"), [(2, True), (1000, False)])
def test_attempts_do_not_time_out_behind_each_other(monkeypatch, most_attempts, all_broken):
    monkeypatch.setattr(backlog, "MAX_ATTEMPTS", most_attempts)
    rig = Rig(rings(60))
    rig.notice()
    run_on_a_slow_machine(rig, until=60, seconds_per_message=0.01)
    assert (len(rig.withdrawn) == 60) == all_broken


def test_more_knots_than_one_batch_each_lose_one_call():
    count = probe.MAX_ROOTS + 50

    async def scenario(federation):
        many = await spawn_rings(federation, size=2, domains=2, knots=count)
        failed = await many.close()
        await come_to_rest(federation, gap=0.1)
        return failed

    assert simulate(scenario, faults=Faults(delay=(0.001, 0.002))) == count


def test_a_ring_of_more_suspects_than_one_batch_is_searched_once(monkeypatch):
    monkeypatch.setattr(probe, "MAX_ROOTS", 4)
    rig = Rig(ring("ab", 40), mode="detect")
    rig.notice("a")
    rig.run(0.0035)
    assert len({message.id for _, _, message in rig.sent if isinstance(message, Probe)}) == 1


def test_a_silent_domain_with_many_waiters_delays_a_knot_by_less_than_a_lease(monkeypatch):
    monkeypatch.setattr(probe, "MAX_ROOTS", 4)
    waiters = [
        each
        for number in range(40)
        for each in (
            node(f"w{number}", "slots", f"a/t{number}"),
            node(f"t{number}", "turn", f"c/call{number}"),
        )
    ]
    rig = Rig({("a", each.key): each for each in waiters} | ring("ab", 2))
    rig.liars["c"] = lambda sender, message: None
    rig.notice("a")
    rig.run(2.5 * Recovery().timeout)
    assert len(rig.withdrawn) == 1


def test_attempts_that_one_domain_holds_up_do_not_defer_a_knot_without_it(monkeypatch):
    monkeypatch.setattr(backlog, "MAX_ATTEMPTS", 2)
    rig = Rig(rings(5, "ac", "held") | rings(1, "ab"))
    rig.lose = lambda sender, peer, message: peer == "c" and isinstance(message, Claim)
    rig.notice("a")
    rig.run(0.01)
    assert [key.partition("-")[0] for _, key in rig.withdrawn] == ["r0"]
    phases = [case.phase for case in rig.detectors["a"].recoveries()]
    assert phases == [Phase.CLAIMING] * 2 + [Phase.DEFERRED] * 3

    rig.apply("a", rig.detectors["a"].reset(rig.now))
    assert rig.detectors["a"].recoveries() == []
    rig.lose = lambda sender, peer, message: False
    rig.run(1.0)
    assert len(rig.withdrawn) == 6


def test_a_knot_that_another_domain_claims_to_be_in_is_not_deferred(monkeypatch):
    monkeypatch.setattr(backlog, "MAX_ATTEMPTS", 2)
    graph = rings(5, "abc", "held") | ring("ab", 2)
    graph["a", "turn0"] = node("turn0", "turn", "b/call1", "c/invented")
    graph["c", "invented"] = node("invented", "turn", "a/call0")
    rig = Rig(graph)
    rig.lose = lambda sender, peer, message: peer == "c" and isinstance(message, Claim)
    rig.notice("a")
    rig.run(2.5 * Recovery().timeout)
    assert [key for _, key in rig.withdrawn] in (["call0"], ["call1"])
