"""Mixed work across three domains for a long time. It fails unless memory stays flat.

Run it with `python -m benchmarks.soak [--minutes 10] [--json]`.
"""

import argparse
import asyncio
import gc
import math
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from statistics import median
from time import monotonic

import msgspec
from msgspec import Struct

import unknot
from benchmarks.harness import check
from benchmarks.memory import resident_bytes
from benchmarks.rings import Rings, come_to_rest
from unknot import SLA, Actor, Admission, Domain, Federation, delegate, stop, tell
from unknot.actors.admission.keys import MAX_KEPT

SAMPLES = 30
BATCH = 16
LAX = SLA(deadline=60.0)
# Objects are those that the collector tracks. Blocks include strings, numbers and bytes.
ALLOWED_GROWTH = {"resident_bytes": 0.03, "objects": 0.005, "blocks": 0.01}


class Sample(Struct, frozen=True):
    seconds: float
    resident_bytes: int
    objects: int
    blocks: int


class Growth(Struct, frozen=True):
    """How much one measure of memory grew after warm-up, and how much it may, as shares."""

    measure: str
    found: float
    at_most: float


class Soaked(Struct, frozen=True, kw_only=True):
    version: int = 1
    done: dict[str, int]
    samples: list[Sample]
    growth: list[Growth]
    flat: bool


class Worker(Actor):
    def __init__(self) -> None:
        self._runs = 0

    async def echo(self, value: int) -> int:
        return value

    async def relay(self, value: int) -> int:
        return await self.ref(Worker, "gamma/worker").echo(value)

    async def hang(self, onward: bool) -> None:
        await (self.ref(Worker, "gamma/idler").hang(False) if onward else asyncio.Event().wait())

    async def count(self, limit: int) -> AsyncIterator[int]:
        for number in range(limit):
            yield number

    async def run(self) -> int:
        self._runs += 1
        return self._runs


class Load:
    """Each kind of work checks its results, and returns how many it did."""

    def __init__(self, federation: Federation) -> None:
        self._federation = federation
        self._rings = Rings()
        self._rounds = self._keyed_runs = 0
        self.done: Counter[str] = Counter()

    async def start(self) -> None:
        domains = [await self._federation.domain(name) for name in ("alpha", "beta", "gamma")]
        alpha, beta, gamma = domains
        for domain in (beta, gamma):
            await domain.spawn(Worker, "worker")
            await domain.spawn(Worker, "idler")
        await beta.spawn(Worker, "executor", concurrency=2 * BATCH, admission=Admission())
        for size in (2, 3, 6):
            await self._rings.add(domains, size)
        self._alpha: Domain = alpha
        self._worker = alpha.ref(Worker, "beta/worker")
        self._idler = alpha.ref(Worker, "beta/idler")
        self._executor = alpha.ref(Worker, "beta/executor")

    async def round(self) -> None:
        self._rounds += 1
        kinds = [self.calls, self.cancels, self.streams, self.knots]
        kinds += [self.delegations, self.keys, self.spawns]
        counts = await asyncio.gather(*(kind() for kind in kinds))
        self.done.update({kind.__name__: n for kind, n in zip(kinds, counts, strict=True)})

    async def calls(self) -> int:
        await tell(self._worker.echo, 0)
        replies = await asyncio.gather(*map(self._worker.relay, range(BATCH)))
        check("replies", replies, list(range(BATCH)))
        return BATCH

    async def cancels(self) -> int:
        """One call is cancelled as it runs, two domains deep, and the others in the queue."""
        tasks = [asyncio.ensure_future(self._idler.hang(True)) for _ in range(BATCH)]
        await asyncio.sleep(0.003)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        check("calls cancelled", sum(task.cancelled() for task in tasks), BATCH)
        check("reply after the cancels", await self._idler.echo(1), 1)
        return BATCH

    async def streams(self) -> int:
        check("items", [item async for item in self._worker.count(40)], list(range(40)))
        async with aclosing(self._worker.count(1000)) as abandoned:
            check("first item", await anext(abandoned), 0)
        return 2

    async def knots(self) -> int:
        return await self._rings.close()

    async def delegations(self) -> int:
        replies = await asyncio.gather(*map(delegate(self._executor.echo, LAX), range(BATCH)))
        check("delegated replies", replies, list(range(BATCH)))
        return BATCH

    async def keys(self) -> int:
        numbers = range(self._keyed_runs, self._keyed_runs + BATCH)
        self._keyed_runs += BATCH
        keyed = [delegate(self._executor.run, LAX, key=f"key-{number}") for number in numbers]
        first = await asyncio.gather(*(run() for run in keyed))
        check("runs, at one for each key", max(first), self._keyed_runs)
        check("replies to repeated keys", await asyncio.gather(*(run() for run in keyed)), first)
        return BATCH

    async def spawns(self) -> int:
        passing = await self._alpha.spawn(Worker, f"passing-{self._rounds}")
        check("reply", await passing.relay(1), 1)
        await stop(passing)
        return 1


def take_sample(seconds: float) -> Sample:
    gc.collect()
    blocks = sys.getallocatedblocks()
    return Sample(seconds, resident_bytes(), len(gc.get_objects()), blocks)


def growth(samples: list[Sample]) -> list[Growth]:
    """The last third against the middle one. In the first, bounded tables are still filling."""
    third = len(samples) // 3

    def of(measure: str) -> float:
        values = [getattr(sample, measure) for sample in samples]
        return median(values[-third:]) / median(values[-2 * third : -third]) - 1

    return [Growth(measure, of(measure), most) for measure, most in ALLOWED_GROWTH.items()]


async def soak(seconds: float, count: int, show: Callable[[Sample], object]) -> Soaked:
    samples = []
    async with Federation() as federation:
        load = Load(federation)
        await load.start()
        # The largest bounded table. On a slow machine it would still be filling after the warm-up.
        for _ in range(min(MAX_KEPT // BATCH, int(10 * seconds))):
            load.done["keys"] += await load.keys()
        began = monotonic()
        for number in range(1, count + 1):
            await load.round()
            while monotonic() - began < seconds * number / count:
                await load.round()
            await come_to_rest(federation)
            samples.append(take_sample(monotonic() - began))
            show(samples[-1])
        counters = federation.snapshot().counters
        check("knots broken", counters.deadlocks_broken, load.done["knots"])
        check("errors that nobody awaited", counters.calls_lost, 0)
    grown = growth(samples)
    flat = all(each.found <= each.at_most for each in grown)
    return Soaked(done=dict(load.done), samples=samples, growth=grown, flat=flat)


def show_progress(sample: Sample) -> None:
    mib = sample.resident_bytes / 2**20
    line = f"{sample.seconds:6.0f} s {mib:8.1f} MiB {sample.objects:10,} objects"
    print(f"{line} {sample.blocks:10,} blocks", file=sys.stderr)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.soak", description=__doc__.split("\n")[0]
    )
    parser.error = lambda message: parser.exit(2, f"{parser.prog}: {message}\n")
    parser.add_argument("--minutes", type=float, default=10.0, help="how long to run (default: 10)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_args(arguments)
    if not 0 < options.minutes < math.inf:
        parser.error(f"--minutes must be a positive number, not {options.minutes:g}")
    seconds = 60 * options.minutes
    report = unknot.run(soak, seconds, max(3, min(SAMPLES, int(seconds))), show_progress)
    if options.json:
        print(msgspec.json.encode(report).decode())
    else:
        print(", ".join(f"{count:,} {kind}" for kind, count in report.done.items()))
        for each in report.growth:
            print(f"{each.measure}: {each.found:+.2%} after warm-up (at most {each.at_most:+.1%})")
        print("Memory is flat." if report.flat else "Memory is not flat.")
    return 0 if report.flat else 1


if __name__ == "__main__":
    sys.exit(main())
