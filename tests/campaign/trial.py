"""One seed of the campaign: a random program under random faults, held to every promise."""

import asyncio
import random
from unittest import mock

from tests.campaign.checker import Checker, Violation
from tests.campaign.interpreter import Run
from tests.campaign.liar import Liar
from tests.campaign.programs import Generator, Program, random_program
from unknot import Recovery
from unknot.actors.kernel import scheduler
from unknot.testing import Crash, Faults, Partition, SimulationFailed
from unknot.testing.simulation import Simulation
from unknot.transport.inprocess import InProcessTransport

DOMAINS = ["alpha", "beta", "gamma", "delta"]


def random_faults(rng, domains, pace, timeout):
    slowest = pace * rng.choice((0, 0.2, 1, 2))
    faults = {"delay": (slowest * rng.choice((0, 0.5)), slowest), "until": 0.0}
    kind = rng.choice(("none", "brief loss", "loss", "partition", "crash", "all"))
    if kind != "none":
        faults["until"] = timeout / 3 if kind == "brief loss" else rng.uniform(0, 6)
        faults["loss"] = rng.choice((0.05, 0.2, 0.5))
        faults["duplicate"] = rng.choice((0, 0.1, 0.5))
    soon = lambda: pace * rng.uniform(0.1, 30)  # noqa: E731
    if kind in ("partition", "all"):
        start = soon()
        cut_off = rng.sample(domains, rng.choice((1, 1, 2)))
        faults["partitions"] = [Partition(cut_off, start, start + rng.choice((0.05, 1, 3, 8)))]
    if kind in ("crash", "all"):
        faults["crashes"] = [Crash(rng.choice(domains), soon(), rng.choice((None, 0, 0.01, 1, 6)))]
    return kind, Faults(**faults)


def run_trial(seed, mode=None, *, only_pollers=False):
    """Returns what happened, or raises `Violation`. `only_pollers` replaces the random calls."""
    rng = random.Random(seed)
    pace = 0.005
    domains = DOMAINS[: rng.choice((2, 2, 3, 3, 4))]
    program = random_program(rng, domains, pace)
    if only_pollers:
        generator = Generator(rng, domains, pace)
        program = Program(generator.actors, generator.pollers_in_turn(), {"poll"})
    mode = mode or rng.choice(("ticketed", "ticketed", "ticketed", "coordinated"))
    recovery = Recovery(mode, grace=None, unsafe=mode == "autonomous")
    endpoints = [*domains, "coordinator"] if mode == "coordinated" else domains
    kind, faults = random_faults(rng, endpoints, pace, recovery.timeout)
    for crash in faults.crashes:
        if crash.domain == "coordinator" and crash.restart_after is None:
            return run_trial(seed, "ticketed")  # with it gone for good, knots rightly stay
    lease = 2.5 * recovery.timeout
    bound = lease + recovery.timeout + recovery.scan_interval
    in_process = kind == "none" and mode == "ticketed" and rng.random() < 0.5
    reuses_tasks, is_lied_to = rng.random() < 0.8, rng.random() < 0.2 and mode != "autonomous"

    async def scenario(federation):
        if in_process:
            federation.__unknot__.transport = InProcessTransport()
        liar = Liar(rng, federation, in_band=mode == "coordinated")
        if is_lied_to:
            await liar.start()
        run = Run(program)
        checker = Checker(run, federation, lease)
        await run.start(federation)
        tasks_before = asyncio.all_tasks()
        with checker.watch_recoveries():
            progress = asyncio.ensure_future(checker.watch_progress(faults.last_change(), bound))
            requests = asyncio.gather(run.requests(), *[liar.lie(pace) for _ in range(is_lied_to)])
            try:
                await asyncio.wait([requests, progress], return_when=asyncio.FIRST_COMPLETED)
                await _until_quiet(run, progress, faults.last_change(), bound)
                checker.check_safety()
                (progress if progress.done() else requests).result()
            finally:
                progress.cancel()
                requests.cancel()
                await asyncio.gather(progress, requests, return_exceptions=True)
        if kind in ("none", "brief loss"):
            checker.check_nobody_was_given_up()
        checker.check_no_residue()
        checker.check_nothing_is_due(asyncio.all_tasks() - tasks_before)
        escalations = sum(event.kind == "recovery.escalated" for event in checker.events)
        return {
            "calls": len(run.invocations),
            "victims": len(checker.victims),
            "escalations": escalations,
            "lies": liar.lies,
            "in process": int(in_process),
            "without task reuse": int(not reuses_tasks),
        }

    simulation = Simulation(scenario, seed, faults, recovery, limit=300)
    simulation.allow_lost_calls = True  # a told script may fail like any other
    try:
        with mock.patch.object(scheduler, "REUSE_TASKS", reuses_tasks):
            return simulation.run()
    except SimulationFailed as failure:
        raise Violation("every run ends", failure) from None


async def _until_quiet(run, progress, healed_at, seconds):
    """Wait until the faults are over, and the program has then done nothing for `seconds`."""
    await asyncio.sleep(healed_at - run.oracle.time())
    moment = None
    while not progress.done() and (moment != run.oracle.moment or run.oracle.knotted_now()):
        moment = run.oracle.moment
        await asyncio.sleep(seconds)
