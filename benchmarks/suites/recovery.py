"""What breaking a deadlock costs: the time of each phase, messages and bytes."""

import asyncio
import gc
import time
from collections.abc import Iterator
from functools import partial
from statistics import median

import uvloop
from msgspec import Struct

from benchmarks.harness import Cell, Chart, Figure, Finding, Table, check
from benchmarks.rings import Tally, come_to_rest, ring_of, spawn_rings
from unknot import Event, Federation, Recovery
from unknot.events import DeadlockBroken, DeadlockDetected
from unknot.testing import Faults, simulate

MODES = ("ticketed", "coordinated")
PLAIN_TIMEOUT = 2.0
PHASES = ["total, ms", "waiting, ms", "probing, ms", "claiming, ms", "aborting, ms"]
COLUMNS = [*PHASES, "messages per knot", "bytes per knot", "failed calls per knot"]


class Shape(Struct, frozen=True):
    size: int = 3
    domains: int = 3
    knots: int = 1


class FineClockLoop(uvloop.Loop):
    """uvloop's own clock counts whole milliseconds, and most phases are shorter."""

    def time(self) -> float:
        return time.monotonic()


async def break_knots(
    shape: Shape, federation: Federation, *, timeout: float | None = None, delay: float = 0.0
) -> list[float]:
    """One figure for each of `COLUMNS`. With several knots, times are their medians."""
    rings = await spawn_rings(federation, size=shape.size, domains=shape.domains, knots=shape.knots)
    events: list[Event] = []
    federation.subscribe(events.append)
    failed = await rings.close(timeout)
    await come_to_rest(federation, gap=max(0.001, 4 * delay))
    counters = federation.snapshot().counters
    check("knots broken", counters.deadlocks_broken, 0 if timeout else shape.knots)
    times = [1000 * median(phase) for phase in zip(*phases(rings.tally, events), strict=True)]
    costs = (counters.control_messages, counters.control_bytes, failed)
    return [*times, *(cost / shape.knots for cost in costs)]


def phases(tally: Tally, events: list[Event]) -> Iterator[tuple[float, ...]]:
    """Waiting runs from the closing call to the probe that found the knot, travel included."""
    broken = {ring_of(e.cycle[0]): e for e in events if isinstance(e, DeadlockBroken)}
    # A ticket's holder reports the knot when its last claim is granted, as it sends the abort.
    reported_at = {
        (ring_of(e.cycle[0]), e.domain): e.time for e in events if isinstance(e, DeadlockDetected)
    }
    for ring, failed_at in tally.failed_at.items():
        total = failed_at - tally.closed_at[ring]
        if (event := broken.get(ring)) is None:
            yield total, total, 0.0, 0.0, 0.0
            continue
        aborting = failed_at - reported_at[ring, event.by]
        waiting = total - event.probing - event.claiming - aborting
        yield total, waiting, event.probing, event.claiming, aborting


async def in_new_federation(shape: Shape, mode: str) -> list[float]:
    async with Federation(recovery=Recovery(mode)) as federation:
        return await break_knots(shape, federation)


def summary(samples: list[list[float]]) -> list[Cell]:
    return [Figure.of(list(column)) for column in zip(*samples, strict=True)]


def in_real_time(key: str, title: str, shapes: dict[str, Shape], rounds: int) -> Table:
    rows = {}
    for label, shape in shapes.items():
        samples: dict[str, list[list[float]]] = {mode: [] for mode in MODES}
        gc.collect()
        is_large = shape.size * shape.knots >= 300 or shape.size * shape.domains >= 1000
        for _ in range(min(rounds, 3) if is_large else rounds):
            for mode in MODES:
                with asyncio.Runner(loop_factory=FineClockLoop) as runner:
                    samples[mode].append(runner.run(in_new_federation(shape, mode)))
        rows |= {f"{label}, {mode}": summary(samples[mode]) for mode in MODES}
    return Table(key, f"From the closing call to DeadlockError, {title}", COLUMNS, rows)


def by_link_delay(delays: list[float], seeds: int) -> Table:
    contenders = [(mode, Recovery(mode), None) for mode in MODES]
    contenders.append((f"a {PLAIN_TIMEOUT:g} s timeout", Recovery("off"), PLAIN_TIMEOUT))
    rows = {}
    for delay in delays:
        faults = Faults(delay=(delay, delay))
        for name, recovery, timeout in contenders:
            scenario = partial(break_knots, Shape(), timeout=timeout, delay=delay)
            rows[f"{1000 * delay:g} ms, {name}"] = summary(
                [simulate(scenario, seed=s, faults=faults, recovery=recovery) for s in range(seeds)]
            )
    title = "A ring of three domains by one-way link delay, in virtual time"
    return Table("recovery-delay", title, COLUMNS, rows, Chart(["total, ms"]))


def run(quick: bool) -> Iterator[Finding]:
    rounds = 1 if quick else 9
    sizes = [2, 300] if quick else [2, 3, 10, 100, 300, 1000]
    shapes = {f"ring of {size:,}": Shape(size=size) for size in sizes}
    yield in_real_time("recovery-ring", "by ring size over three domains", shapes, rounds)

    counts = [1, 4] if quick else [1, 2, 4, 16, 64]
    shapes = {f"in {count}": Shape(size=counts[-1], domains=count) for count in counts}
    title = f"for a ring of {counts[-1]} by the number of its domains"
    yield in_real_time("recovery-domains", title, shapes, rounds)

    counts = [1, 10] if quick else [1, 10, 100, 1000]
    shapes = {f"{count:,} at once": Shape(knots=count) for count in counts}
    yield in_real_time("recovery-knots", "by three-domain knots at once", shapes, rounds)

    yield by_link_delay([0.005] if quick else [0.0, 0.001, 0.005, 0.025, 0.1], rounds)
