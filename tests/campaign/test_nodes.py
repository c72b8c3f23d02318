import logging
from collections import Counter

import pytest

from tests.campaign.checker import Violation
from tests.campaign.nodes import MUTATIONS, run_trial


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.CRITICAL, "unknot")


def test_the_promises_hold_while_nodes_come_go_and_fail():
    totals = Counter()
    for seed in range(6):
        totals.update(run_trial(seed, size=3))
    kinds = ("join", "leave", "deploy", "faults", "victims", "timed knots", "runs")
    assert all(totals[kind] for kind in kinds), totals


@pytest.mark.parametrize(
    ("safeguard", "broken"),
    [
        ("fence", {"one writer"}),
        ("telling-shares", {"a move fails no call", "no pause"}),
        ("adoption", {"nothing is lost", "work goes on"}),
    ],
)
def test_the_campaign_finds_a_missing_safeguard(safeguard, broken):
    def promise_broken_by(seed):
        try:
            run_trial(seed, size=2)
        except Violation as violation:
            return violation.promise

    with MUTATIONS[safeguard]():
        assert any(promise_broken_by(seed) in broken for seed in range(60))
