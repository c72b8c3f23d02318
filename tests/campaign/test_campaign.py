import logging

import pytest

from tests.campaign.checker import Violation
from tests.campaign.mutations import MUTATIONS
from tests.campaign.trial import run_trial


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.CRITICAL, "unknot")


def test_the_promises_hold_under_random_faults():
    results = [run_trial(seed) for seed in range(400)]
    assert sum(result["victims"] for result in results) > 200
    assert sum(result["escalations"] for result in results) > 10
    for variant in ("lies", "in process", "without task reuse"):
        assert sum(result[variant] for result in results) > 10


@pytest.mark.parametrize("seed", [3074, 3554])
def test_a_domain_that_is_asked_late_is_not_called_silent(seed):
    """In these runs a claim waits behind the liar's until its time is nearly up."""
    assert run_trial(seed)["victims"] > 0


@pytest.mark.parametrize("seed", [8514, 15307, 18152, 79871, 80912])
def test_a_task_that_could_only_cancel_a_member_of_the_knot_loses_no_call(seed):
    assert run_trial(seed)["victims"] > 0


@pytest.mark.parametrize("seed", [14919, 24972, 34715, 48120])
def test_a_chain_keeps_its_age_through_a_long_delay(seed):
    assert run_trial(seed)["victims"] > 0


def first_violation(mode=None, among=None, only_pollers=False):
    for seed in range(5000):
        try:
            run_trial(seed, mode, only_pollers=only_pollers)
        except Violation as violation:
            if among is None or violation.promise in among:
                return violation.promise
    return None


@pytest.mark.parametrize(
    ("safeguard", "broken"),
    [
        ("evidence", {"no stranger"}),
        ("patience", {"no silence"}),
        ("seniority", {"no starvation"}),
        ("pins", {"no second victim"}),
        ("epochs", {"no phantom"}),
        ("still-queued", {"the victim never ran"}),
        ("recovery-resends", {"no silence"}),
        ("link-resends", {"no silence", "every run ends"}),
    ],
)
def test_the_campaign_finds_a_missing_safeguard(safeguard, broken):
    with MUTATIONS[safeguard]():
        assert first_violation(among=broken, only_pollers=safeguard == "epochs") is not None


def test_the_campaign_finds_fault_with_unguarded_recovery():
    assert first_violation("autonomous") is not None
