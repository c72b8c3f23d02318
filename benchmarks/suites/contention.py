"""Whether work gets done when knots are many, and what that costs. It runs in virtual time."""

import asyncio
import gc
import logging
from collections.abc import Iterator
from functools import partial
from time import process_time

from benchmarks import knots
from benchmarks.harness import Cell, Finding, Table
from benchmarks.jobs import (
    Load,
    Outcome,
    contend,
    in_a_loop,
    one_at_a_time,
    with_retrying,
    with_timeouts,
)
from benchmarks.rings import come_to_rest, spawn_rings
from unknot import Federation, Recovery
from unknot.testing import Faults, simulate

CLIENTS = {
    "one at a time": (one_at_a_time, "off"),
    "timeouts with back-off": (lambda: with_timeouts, "off"),
    "retried in a loop": (lambda: in_a_loop, "ticketed"),
    "retrying": (lambda: with_retrying, "ticketed"),
}
GROWING = {
    "one knot, by gather": knots.fan_out("gather"),
    "one knot, by a task group": knots.fan_out("task group"),
    "one knot, by as_completed": knots.fan_out("as_completed"),
    "one knot, with workers that go on working": knots.fan_out("gather", linger=100.0),
    "one knot, through one worker": knots.fan_out("gather", shared=True),
    "one knot over three domains": knots.fan_out("gather", domains=3),
    "knots behind knots": knots.knots_behind_knots,
    "overlapping knots": knots.overlapping_knots,
    "a reentrant pool": knots.reentrant_pool,
}
POOLS = {
    "two pools": knots.busy_pools(2, 1),
    "three pools": knots.busy_pools(3, 1),
    "three pools in three domains": knots.busy_pools(3, 3),
}


def outcome(name: str, load: Load) -> Outcome:
    make_client, mode = CLIENTS[name]
    scenario = partial(contend, load, make_client())
    return simulate(scenario, faults=Faults(delay=(0.001, 0.002)), recovery=Recovery(mode))


def throughput(quick: bool) -> Iterator[Finding]:
    most = 6 if quick else 100
    loads = {f"{jobs} jobs": Load(jobs) for jobs in ([most] if quick else [3, 10, 30, most])}
    loads[f"{most} jobs within 10 s"] = Load(most, spread=10.0)
    loads[f"{most} jobs, 30 actors"] = Load(most, actors=30)
    loads[f"{most} jobs, three domains"] = Load(most, domains=3)
    runs = {
        f"{label}, {name}": outcome(name, load) for label, load in loads.items() for name in CLIENTS
    }
    rows: dict[str, list[Cell]] = {
        label: [run.finished / run.seconds, run.seconds, run.victims] for label, run in runs.items()
    }
    title = "Jobs of seven calls on ten actors, for at most 60 s"
    yield Table("contention", title, ["jobs/s", "seconds", "victims"], rows)


def cost_of(program: knots.Program, size: int, mode: str = "ticketed") -> tuple[float, float]:
    """Seconds of processor time, and of virtual time."""

    async def timed(federation: Federation) -> tuple[float, float]:
        gc.collect()
        began = process_time()
        await program(size, federation)
        return process_time() - began, asyncio.get_running_loop().time()

    return simulate(timed, recovery=Recovery(mode))


def growth(quick: bool) -> Iterator[Finding]:
    size, rounds = (4, 1) if quick else (100, 5)
    rows: dict[str, list[Cell]] = {}
    for label, program in GROWING.items():
        runs = [[cost_of(program, each)[0] for each in (size, 10 * size)] for _ in range(rounds)]
        small, large = map(min, zip(*runs, strict=True))
        rows[label] = [1000 * small, 1000 * large, large / small]
    columns = [f"{size:,}, ms", f"{10 * size:,}, ms", "ratio"]
    yield Table("contention-growth", "Processor time by victims, or by slots", columns, rows)


def healthy_pools(quick: bool) -> Iterator[Finding]:
    size, rounds = (10, 1) if quick else (500, 3)
    shares = {}
    for label, program in POOLS.items():
        runs = [
            [cost_of(program, size, mode) for mode in ("off", "ticketed")] for _ in range(rounds)
        ]
        (off, _), (on, seconds) = map(min, zip(*runs, strict=True))
        shares[label] = 100 * (on - off) / seconds
    rows: dict[str, list[Cell]] = {label: [share] for label, share in shares.items()}
    title = f"What watching full, healthy pools of {size} slots and more costs"
    yield Table("contention-pools", title, ["% of a core"], rows)


async def ring_messages(domains: int, federation: Federation) -> int:
    rings = await spawn_rings(federation, size=domains, domains=domains, knots=1)
    await rings.close()
    await come_to_rest(federation, gap=0.1)
    return federation.snapshot().counters.control_messages


def long_rings(quick: bool) -> Iterator[Finding]:
    size = 2 if quick else 10
    rows: dict[str, list[Cell]] = {}
    for delay in (0.0, 0.001, 0.005):
        faults = Faults(delay=(delay, delay))
        small, large = (
            simulate(partial(ring_messages, each), faults=faults) for each in (size, 10 * size)
        )
        rows[f"{1000 * delay:g} ms"] = [small, large, large / small]
    columns = [f"{size} domains", f"{10 * size} domains", "ratio"]
    yield Table("contention-rings", "Control messages for a ring, by link delay", columns, rows)


def run(quick: bool) -> Iterator[Finding]:
    log = logging.getLogger("unknot")
    level = log.level
    log.setLevel(logging.ERROR)  # the alarms of runs that are meant to go badly
    try:
        for part in (throughput, growth, healthy_pools, long_rings):
            yield from part(quick)
    finally:
        log.setLevel(level)
