import logging

import pytest

from tests.campaign.checker import Violation
from tests.campaign.nodes import FAULTS, MOVES, MUTATIONS, run_trial


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.CRITICAL, "unknot")


@pytest.mark.parametrize(("seed", "event"), list(enumerate((*MOVES, *FAULTS))))
def test_the_promises_hold_while_nodes_come_go_and_fail(seed, event):
    counts = run_trial(seed, size=3, event=event)
    assert counts[event if event in MOVES else "faults"] == 1
    assert counts["calls"] > 5


@pytest.mark.parametrize(
    ("safeguard", "event", "broken"),
    [
        ("fence", "freeze", {"one writer"}),
        ("telling-shares", "deploy", {"a move fails no call", "no pause"}),
        ("adoption", "kill", {"nothing is lost", "work goes on"}),
    ],
)
def test_the_campaign_finds_a_missing_safeguard(safeguard, event, broken):
    def promise_broken_by(seed):
        try:
            run_trial(seed, size=2, event=event)
        except Violation as violation:
            return violation.promise

    with MUTATIONS[safeguard]():
        assert any(promise_broken_by(seed) in broken for seed in range(60))
