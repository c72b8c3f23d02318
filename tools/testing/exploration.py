"""Many seeded runs of one scenario, in search of its deadlocks and hangs."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from msgspec import Struct

from unknot.core.checks import require_count
from unknot.core.events import DeadlockBroken, DeadlockDetected, Event
from unknot.core.log import log
from unknot.policies.recovery.settings import Recovery
from unknot.testing.blame import describe, locate
from unknot.testing.faults import BadSetUp, Faults
from unknot.testing.simulation import (
    DEFAULT_LIMIT,
    DEFAULT_RECOVERY,
    Scenario,
    Simulation,
    SimulationFailed,
)

DEFAULT_SEEDS = 1000
SLOW_LINKS = Faults(delay=(0.0, 0.005))

_MAX_CYCLES_PER_RUN = 100


class Finding(Struct, frozen=True):
    """A deadlock or a failure that `explore` found in one run.

    Attributes:
        seed: `simulate` repeats the run, given this seed and the same faults and recovery.
        message: The cycle with its methods, or what went wrong.
        cycle: The addresses in the deadlock. For a failure, those of the last deadlock before it.
        where: For an exception, the innermost `file:line` of the app's own code.
    """

    seed: int
    message: str
    cycle: tuple[str, ...] = ()
    where: str = ""


class Exploration(Struct, frozen=True):
    """What `explore` found.

    Attributes:
        runs: How many seeds it tried.
        faults: The faults of each run, which `simulate` needs to repeat one.
        failures: The runs that hung, lost an error or raised.
        deadlocks: Each distinct cycle of each run (up to 100), whether or not recovery broke it.
    """

    runs: int
    faults: Faults
    failures: list[Finding]
    deadlocks: list[Finding]


def explore(
    scenario: Scenario[Any],
    *,
    seeds: int | Iterable[int] = DEFAULT_SEEDS,
    faults: Faults = SLOW_LINKS,
    recovery: Recovery = DEFAULT_RECOVERY,
    limit: float = DEFAULT_LIMIT,
    progress: Callable[[], object] | None = None,
    errors: Collection[type[Exception]] = (),
    carry: Collection[ContextVar[Any]] = (),
) -> Exploration:
    """Simulate `scenario` under many seeds, and collect its deadlocks and failures.

        found = explore(scenario, seeds=200)
        assert not found.deadlocks and not found.failures

    Args:
        scenario: An async function that starts its domains in the federation that it is given.
        seeds: How many seeds to try, counting from 0, or the seeds themselves.
        faults: What goes wrong in each run. By default packets take up to 5 ms.
        recovery, errors, carry: As for `Federation`.
        limit: The virtual seconds after which a run fails.
        progress: Called after each run.

    Raises:
        TypeError, ValueError: A setting is wrong, the scenario starts no domain, or a fault names
            a domain that never starts. What the scenario raises is a finding, and is not raised.
        RecoveryInterlockError: The recovery timeout is too short for the network's delay.
        RuntimeError: An event loop is already running.
    """
    if not isinstance(seeds, Iterable):
        require_count("seeds", seeds)
        seeds = range(seeds)
    runs, failures, deadlocks = 0, list[Finding](), list[Finding]()
    with _quiet_log():
        for seed in seeds:
            simulation = Simulation(
                scenario, seed, faults, recovery, limit, errors=errors, carry=carry
            )
            cycles = _Cycles(seed)
            simulation.observers.append(cycles.record)
            try:
                simulation.run()
            except SimulationFailed as failure:
                failures.append(Finding(seed, str(failure).partition(": ")[2], cycles.last))
            except BadSetUp:
                raise
            except (Exception, asyncio.CancelledError, SystemExit) as error:
                failures.append(Finding(seed, describe(error), cycles.last, locate(error)))
            else:
                _require_domains(simulation)
            deadlocks += cycles.found.values()
            runs += 1
            if progress is not None:
                progress()
    if not runs:
        raise ValueError("seeds is empty, so nothing would be tested: give at least one")
    return Exploration(runs, faults, failures, deadlocks)


def _require_domains(simulation: Simulation[Any]) -> None:
    if not simulation.domains():
        raise BadSetUp(
            "the scenario started no domain in the federation that it was given, so there is "
            "nothing to explore: use that federation, and do not make another"
        )


class _Cycles:
    """The distinct deadlocks that one run's events show."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self.found: dict[str, Finding] = {}
        self.last: tuple[str, ...] = ()

    def record(self, event: Event) -> None:
        if not isinstance(event, DeadlockDetected | DeadlockBroken) or not event.cycle:
            return
        steps = list(zip(event.cycle, event.methods, strict=True))
        least = min(steps)  # one cycle reads the same wherever it was found
        steps = min(steps[at:] + steps[:at] for at, step in enumerate(steps) if step == least)
        self.last = tuple(address for address, _ in steps)
        message = " -> ".join(f"{address}.{method}" for address, method in (*steps, steps[0]))
        if len(self.found) < _MAX_CYCLES_PER_RUN:
            self.found[message] = Finding(self._seed, message, self.last)


@contextmanager
def _quiet_log() -> Iterator[None]:
    """The findings say it all once. The log would say it again for every seed."""
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)
