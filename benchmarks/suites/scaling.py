"""Whether ten times the job costs about ten times as much, and what an idle actor holds."""

import asyncio
import gc
import tracemalloc
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from time import process_time

from uvloop.loop import TimerHandle

import unknot
from benchmarks.harness import Cell, Figure, Finding, Table, check, interleave
from benchmarks.memory import resident_bytes
from benchmarks.rings import spawn_rings, until
from unknot import Actor, Federation, Recovery

Job = Callable[[Federation, int], Awaitable[None]]


class Echo(Actor):
    async def echo(self, value: int) -> int:
        return value


class Gate(Actor):
    def __init__(self, opened: asyncio.Event) -> None:
        self._opened = opened

    async def enter(self, value: int) -> int:
        await self._opened.wait()
        return value


class Waiter(Actor):
    def __init__(self, begun: list[int]) -> None:
        self._begun = begun

    async def wait(self, value: int) -> int:
        self._begun.append(value)
        return await self.ref(Gate, "beta/gate").enter(value)


async def actors(federation: Federation, count: int) -> None:
    domain = await federation.domain("alpha")
    refs = [await domain.spawn(Echo, f"echo-{number}") for number in range(count)]
    check("replies", [await ref.echo(1) for ref in refs], [1] * count)


async def waiters(federation: Federation, count: int) -> None:
    """Turns in one domain queue behind a blocked actor in another, for long enough to be probed."""
    alpha, beta = await federation.domain("alpha"), await federation.domain("beta")
    opened = asyncio.Event()
    await beta.spawn(partial(Gate, opened), "gate", mailbox=count)
    begun: list[int] = []
    waiter = partial(Waiter, begun)
    refs = [await alpha.spawn(waiter, f"waiter-{number}") for number in range(count)]
    replies = asyncio.gather(*(ref.wait(number) for number, ref in enumerate(refs)))
    gap = 2 * Recovery().probe_after
    # Not by snapshots: each visits every actor, and a larger job would take more of them.
    await until(lambda: len(begun) == count, "all have begun", gap)
    await asyncio.sleep(gap)
    await asyncio.sleep(gap)
    await until(lambda: federation.snapshot().counters.queued == count - 1, "all are queued", gap)
    opened.set()
    check("replies", await replies, list(range(count)))


async def knots(federation: Federation, count: int) -> None:
    await (await spawn_rings(federation, size=3, domains=3, knots=count)).close()


async def ring(federation: Federation, size: int) -> None:
    await (await spawn_rings(federation, size=size, domains=3, knots=1)).close()


JOBS: dict[str, tuple[Job, int]] = {
    "actors": (actors, 2000),
    "waiters": (waiters, 500),
    "knots": (knots, 100),
    "ring size": (ring, 100),
}


async def processor_ms(job: Job, size: int) -> float:
    """From an empty federation to its shutdown, with the garbage collector on."""
    began = process_time()
    async with Federation() as federation:
        await job(federation, size)
    return 1000 * (process_time() - began)


async def peak_kib(job: Job, size: int) -> float:
    gc.collect()
    tracemalloc.start()
    try:
        # Tracing slows the loop several times over, which the default timeout takes for silence.
        async with Federation(recovery=Recovery(timeout=30.0)) as federation:
            await job(federation, size)
        return tracemalloc.get_traced_memory()[1] / 1024
    finally:
        tracemalloc.stop()


async def tenfold(job: Job, size: int, rounds: int) -> list[Cell]:
    sizes = {"small": size, "large": 10 * size}
    times = await interleave(
        {key: partial(processor_ms, job, n) for key, n in sizes.items()}, rounds
    )
    small, large = await peak_kib(job, size), await peak_kib(job, 10 * size)
    growth = Figure.ratio(times["large"], times["small"])
    return [
        Figure.of(times["small"]),
        Figure.of(times["large"]),
        growth,
        small,
        large,
        large / small,
    ]


def pending_timers() -> int:
    return sum(type(thing) is TimerHandle and not thing.cancelled() for thing in gc.get_objects())


async def idle(count: int) -> list[Cell]:
    """Each actor has served a call. Its name and a ref to it are counted."""
    async with Federation() as federation:
        domain = await federation.domain("alpha")
        before, refs = resident_bytes(), []
        for number in range(count):
            refs.append(await domain.spawn(Echo, f"echo-{number}"))
            check("reply", await refs[-1].echo(number), number)
        await asyncio.sleep(0.01)
        held = resident_bytes() - before
        # A timer of our own shows that the count can see one.
        witness = asyncio.get_running_loop().call_later(3600, print)
        timers = pending_timers() - 1
        witness.cancel()
        check("the count of timers saw ours", timers >= 0, True)
        return [held / count, timers, len(asyncio.all_tasks()) - 1]


def run(quick: bool) -> Iterator[Finding]:
    rows = {}
    for name, (job, full_size) in JOBS.items():
        size = full_size // 30 if quick else full_size
        cells = unknot.run(tenfold, job, size, 1 if quick else 5)
        rows[f"{name}, {size:,} to {10 * size:,}"] = cells
    columns = ["small, CPU ms", "large, CPU ms", "time, ×", "small, KiB", "large, KiB", "memory, ×"]
    yield Table("scaling", "Ten times the job: processor time and peak memory", columns, rows)

    count = 2000 if quick else 1_000_000
    # A new process, since memory that earlier jobs freed here would be used again unseen.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        cells = pool.submit(unknot.run, idle, count).result()
    columns = ["resident bytes each", "timers", "tasks"]
    yield Table("scaling-idle", "Idle actors", columns, {f"{count:,} actors": cells})
