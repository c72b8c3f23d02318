import random

import pytest

from unknot import RecoveryInterlockError
from unknot.core.recovery import TokenRequest
from unknot.core.timers import TimerQueue
from unknot.policies import RecoveryCoordinator
from unknot.policies.recovery.coordinator import TokenServer
from unknot.policies.recovery.settings import Recovery

AB, BC, CA = ("alpha", "beta"), ("beta", "gamma"), ("gamma", "alpha")


@pytest.fixture
def coordinator():
    return RecoveryCoordinator("alpha", serialized=True)


def test_it_refuses_unless_serialised():
    coordinator = RecoveryCoordinator("alpha", serialized=False)
    with pytest.raises(RecoveryInterlockError, match="alpha would recover without serialising"):
        coordinator.propose_recovery([AB])
    assert coordinator.in_flight == set()


def test_an_edge_in_flight_is_refused_and_nothing_of_the_proposal_is_taken(coordinator):
    coordinator.propose_recovery([AB])
    with pytest.raises(RecoveryInterlockError, match="alpha -> beta is already in flight"):
        coordinator.propose_recovery([BC, AB])
    assert coordinator.in_flight == {AB}


@pytest.mark.parametrize(
    ("flying", "proposed"),
    [([AB, BC], [CA]), ([AB], [BC, CA]), ([], [AB, BC, CA]), ([], [("alpha", "alpha")])],
)
def test_edges_that_would_close_a_cycle_are_refused(coordinator, flying, proposed):
    coordinator.propose_recovery(flying)
    with pytest.raises(RecoveryInterlockError, match="wait on each other") as refusal:
        coordinator.propose_recovery(proposed)
    assert all(" -> ".join(edge) in str(refusal.value) for edge in flying + proposed)
    assert coordinator.in_flight == set(flying)


def test_a_release_makes_room_and_may_be_repeated(coordinator):
    coordinator.propose_recovery(edge for edge in [AB, BC])
    coordinator.release([AB])
    coordinator.release([AB])
    coordinator.propose_recovery([CA])
    assert coordinator.in_flight == {BC, CA}


def test_it_refuses_exactly_what_a_search_of_the_paths_refuses(coordinator):
    rng, flying, refused = random.Random(0), set(), 0
    for _ in range(1000):
        edge = tuple(rng.sample("abcdef", 2))
        reached = {edge[1]}
        for _ in range(6):
            reached |= {awaited for waiter, awaited in flying if waiter in reached}
        if rng.random() < 0.4:
            coordinator.release([edge])
            flying.discard(edge)
        elif edge in flying or edge[0] in reached:
            refused += 1
            with pytest.raises(RecoveryInterlockError):
                coordinator.propose_recovery([edge])
        else:
            coordinator.propose_recovery([edge])
            flying.add(edge)
        assert coordinator.in_flight == flying
    assert refused > 100


@pytest.mark.parametrize(
    "edges", [AB, None, [BC, ("alpha",)], [BC, (*AB, "gamma")], [BC, ("alpha", ["beta"])]]
)
@pytest.mark.parametrize("method", ["propose_recovery", "release"])
def test_bad_edges_are_named_and_change_nothing(coordinator, method, edges):
    coordinator.propose_recovery([BC])
    with pytest.raises(TypeError, match="pair"):
        getattr(coordinator, method)(edges)
    assert coordinator.in_flight == {BC}


@pytest.mark.parametrize(
    ("arguments", "cause"), [(("alpha", "false"), "serialized"), ((None, True), "domain_id")]
)
def test_bad_settings_are_named(arguments, cause):
    with pytest.raises(TypeError, match=cause):
        RecoveryCoordinator(*arguments)


class Server:
    """A token server, and as much of an environment as it uses."""

    domain, settings = "coordinator", Recovery("coordinated")

    def __init__(self):
        self.now, self.timers = 0.0, TimerQueue()
        self.after = self.timers.at  # the time stays 0
        self.tokens = TokenServer(self)

    def send(self, peer, answer):
        self.answer = answer

    def ask(self, owner, callee, request=1):
        self.tokens.request(owner, TokenRequest(request, (owner, callee), callee, 2.0))
        return self.answer.granted


def test_one_token_covers_all_that_is_connected_and_others_go_side_by_side():
    server = Server()
    assert server.ask("alpha", "beta")
    assert server.ask("alpha", "beta")  # a resend
    assert not server.ask("gamma", "beta")  # it closes no cycle, but it touches beta
    assert server.ask("delta", "epsilon")
    server.tokens.release("gamma", 1)
    server.tokens.release("alpha", 0)
    assert not server.ask("gamma", "beta")
    server.tokens.release("alpha", 1)
    assert server.ask("gamma", "beta")


def test_a_token_whose_release_is_lost_lapses_or_yields_to_its_owners_next():
    server = Server()
    assert server.ask("alpha", "beta")
    assert server.ask("alpha", "gamma", request=2)
    assert not server.ask("alpha", "beta", request=1)
    server.timers.run_due(4.9)
    assert not server.ask("gamma", "beta")
    server.timers.run_due(5.0)
    assert server.ask("gamma", "beta")


def test_a_stranger_that_keeps_renewing_its_token_holds_others_up_for_one_timeout():
    server, answers = Server(), []
    for request in range(1, 6):
        assert server.ask("stranger", "beta", request)
        answers.append(server.ask("alpha", "beta", request))
        server.now += 0.5
    assert answers == [False, False, False, False, True]
