import logging
from collections import Counter

import pytest

from tests.durable_campaign.model import Violation
from tests.durable_campaign.mutations import MUTATIONS
from tests.durable_campaign.runs import mutations as run_mutations
from tests.durable_campaign.runs import trial as runs
from tests.durable_campaign.trial import run_trial


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.CRITICAL, "unknot")


def test_the_promises_hold_under_random_faults():
    totals = Counter()
    for seed in range(200):
        totals.update(run_trial(seed))
    assert totals["unknown outcomes"] > 50
    assert totals["new owners"] > 100
    assert min(totals.values()) > 0, f"the campaign no longer tries everything: {totals}"


def test_the_rules_of_runs_logs_and_readers_hold_under_random_faults():
    totals = Counter()
    for seed in range(150):
        totals.update(runs.run_trial(seed))
    assert min(totals.values()) > 0, f"the campaign no longer tries everything: {totals}"


def test_a_late_retry_of_a_runs_passivation_does_not_lose_its_wake():
    assert runs.run_trial(30416)["signals"] == 1


def test_a_passivation_stops_a_run_that_was_still_being_stored():
    assert runs.run_trial(4412)["signals"] == 2


def test_commits_that_fail_are_not_counted_as_a_runs_crashes():
    totals = runs.run_trial(8509)
    assert (totals["replays"] >= 5, totals["pauses"]) == (True, 0)


def test_a_run_keeps_its_slot_when_its_actor_is_stopped_as_it_starts():
    assert runs.run_trial(24182)["runs"] == 2


def test_a_run_that_overtakes_the_queue_of_a_passivating_actor_ends():
    assert runs.run_trial(76807)["runs"] == 3


@pytest.mark.parametrize("trial", [run_trial, runs.run_trial])
def test_one_seed_gives_one_run(trial):
    assert [trial(seed) for seed in range(10)] == [trial(seed) for seed in range(10)]


@pytest.mark.parametrize(
    ("safeguard", "broken"),
    [
        ("rollback", {"a failed turn leaves nothing"}),
        ("receipts", {"nothing is applied twice"}),
        ("lease-epoch", {"no stale answer", "memory agrees with the store"}),
        ("commit-first", {"nothing confirmed is lost"}),
        ("replay", {"a recorded step never runs again"}),
        ("step-names", {"a step gets its own result"}),
        ("pause", {"a replay that differs is not guessed at"}),
        ("suspend", {"a stored run finishes"}),
    ],
)
def test_the_campaign_finds_a_missing_safeguard(safeguard, broken):
    trial = run_trial if safeguard in MUTATIONS else runs.run_trial
    with (MUTATIONS | run_mutations.MUTATIONS)[safeguard]():
        for seed in range(2000):
            try:
                trial(seed)
            except Violation as violation:
                if violation.promise in broken:
                    return
    pytest.fail("no seed noticed")
