"""Many seeded runs of one scenario, in search of its deadlocks and hangs."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from msgspec import Struct

from unknot.actors.api.support import log
from unknot.policies.events import DeadlockBroken, DeadlockDetected, Event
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
from unknot.transport.checks import require_count

DEFAULT_SEEDS = 1000
SLOW_LINKS = Faults(delay=(0.0, 0.005))

_MAX_CYCLES_PER_RUN = 100


class Finding(Struct, frozen=True):
    """`simulate(scenario, seed=seed, faults=...)`, with the same faults, repeats it."""

    seed: int
    message: str
    cycle: tuple[str, ...] = ()
    """For a failure, the last deadlock before it."""
    where: str = ""
    """For an exception, the innermost `file:line` of the app's own code."""


class Exploration(Struct, frozen=True):
    runs: int
    faults: Faults
    failures: list[Finding]
    """Runs that hung, lost an error or raised."""
    deadlocks: list[Finding]
    """Each distinct cycle of each run, whether or not recovery broke it."""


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
    """Simulate `scenario` for each seed: a count, or the seeds. `progress` is called after each."""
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
            simulation.observers.append(cycles.note)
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
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self.found: dict[str, Finding] = {}
        self.last: tuple[str, ...] = ()

    def note(self, event: Event) -> None:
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
