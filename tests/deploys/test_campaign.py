import logging

import pytest

from tests.campaign.checker import Violation
from tests.deploys.campaign import run_trial
from tests.deploys.mutations import MUTATIONS


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.CRITICAL, "unknot")


def test_the_promises_hold_through_random_takeovers():
    results = [run_trial(seed) for seed in range(12)]
    assert sum(result["takeovers"] for result in results) > 12
    assert sum(result["victims"] for result in results) > 25


@pytest.mark.parametrize(
    ("safeguard", "broken"),
    [
        ("last-packet", {"a deploy fails no call"}),
        ("needed-calls", {"a handover ends"}),
        ("holding-in-setup", {"a deploy fails no call", "once completes"}),
        ("doubt", {"at most once"}),
        ("outranking", {"the old owner stops", "one owner"}),
    ],
)
def test_the_campaign_finds_a_missing_safeguard(safeguard, broken):
    def promise_broken_by(seed):
        try:
            run_trial(seed)
        except Violation as violation:
            return violation.promise

    with MUTATIONS[safeguard]():
        assert any(promise_broken_by(seed) in broken for seed in range(60))
