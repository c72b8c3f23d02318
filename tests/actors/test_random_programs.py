"""Random call trees on real loops, beside the all-seeing wait graph."""

import asyncio
import logging
import random

import pytest

from tests.campaign.checker import Checker
from tests.campaign.interpreter import Run
from tests.campaign.programs import random_program
from tests.world import passes
from unknot import Federation, Recovery

PACE = 0.0005


@pytest.mark.parametrize("domains", [["home"], ["alpha", "beta", "gamma"]], ids=["one", "three"])
async def test_every_run_ends_and_only_knotted_calls_that_never_ran_are_failed(domains, caplog):
    caplog.set_level(logging.CRITICAL, "unknot")
    victims = 0
    for seed in range(150):
        run = Run(random_program(random.Random(seed), domains, PACE), sleep=_yield_instead)
        tasks_before = asyncio.all_tasks()
        recovery = Recovery(probe_after=PACE, scan_interval=0.005, grace=None)
        async with Federation(recovery=recovery) as federation:
            checker = Checker(run, federation, lease=5.0)
            await run.start(federation)
            await run.requests()
            while asyncio.all_tasks() != tasks_before:  # told work goes on after the requests
                await passes()
            await passes()
            # A pin whose victim's caller stopped waiting goes at its next look, which is a timer.
            async with asyncio.timeout(recovery.timeout):  # far short of a lease
                while federation.snapshot().counters.pins:  # noqa: ASYNC110
                    await asyncio.sleep(PACE)
            checker.check_safety()
            checker.check_no_residue()
        victims += len(checker.victims)
    assert victims > 20  # the programs do deadlock


async def _yield_instead(seconds):
    await passes(round(10 * seconds / PACE))
