"""Calls, tells, spawning and idle memory, beside the naive actor and the peers."""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from statistics import median
from time import perf_counter

import uvloop

from benchmarks import peers
from benchmarks.harness import Chart, Figure, Finding, Skipped, Table, check, interleave
from benchmarks.peers import ASKER, BETWEEN_DOMAINS, UNKNOT, Contender, Spawn

ROUNDS = 21
SAMPLE_SECONDS = 0.05
FEWEST = 200  # messages or actors in a sample; 100 askers share them evenly
SPAWNED = 400
IDLE_ACTORS = 6_000
IDLE_THREADS = 1_000

ONE, HUNDRED, SUSPENDING, TELLS, SPAWNS = "one asker", "100 askers", "suspending", "tells", "spawns"
ACTORS = "100 actors ask"

Workload = Callable[[Contender, int], Awaitable[float]]
Rates = dict[str, dict[str, list[float]]]  # by workload, then contender: a rate for each round


async def calls(contender: Contender, count: int, askers: int = 1, slowly: bool = False) -> float:
    add = contender.add_slowly if slowly else contender.add

    async def ask(ref: object) -> list[int]:
        return [await add(ref, 1) for _ in range(count // askers)]

    async with contender.system() as spawn:
        (ref,) = await started(contender, spawn, range(1))
        began = perf_counter()
        replies = await asyncio.gather(*(ask(ref) for _ in range(askers)))
        seconds = perf_counter() - began
    check_replies(contender, replies, count)
    return count / seconds


async def calls_from_actors(contender: Contender, count: int) -> float:
    """Each call is made from a turn, as most are in an app, and so is a wait in the graph."""
    async with contender.system() as spawn:
        await started(contender, spawn, range(1))
        askers = await started(contender, lambda name: spawn(f"{ASKER}-{name}"), range(100))
        began = perf_counter()
        asking = [contender.ask_often(asker, "counter-0", count // 100) for asker in askers]
        replies = await asyncio.gather(*asking)
        seconds = perf_counter() - began
    check_replies(contender, replies, count)
    return count / seconds


def check_replies(contender: Contender, replies: list[list[int]], count: int) -> None:
    totals = sorted(total for asker in replies for total in asker)
    right = sum(total == expected for expected, total in enumerate(totals, 1))
    check(f"right replies from {contender.name}", right, count)


async def tells(contender: Contender, count: int) -> float:
    async with contender.system() as spawn:
        (ref,) = await started(contender, spawn, range(1))
        began = perf_counter()
        await contender.tell(ref, count)
        total = await contender.add(ref, 0)  # waits its turn behind them all
        seconds = perf_counter() - began
    check(f"tells handled by {contender.name}", total, count)
    return count / seconds


async def spawns(contender: Contender, count: int) -> float:
    async with contender.system() as spawn:
        began = perf_counter()
        refs = await started(contender, spawn, range(count))
        seconds = perf_counter() - began
        totals = {await contender.add(ref, 1) for ref in refs}
    check(f"totals of separate actors of {contender.name}", totals, {1})
    return count / seconds


async def started(contender: Contender, spawn: Spawn, numbers: range) -> list[object]:
    """Actors that have each served a call, since some peers make none until it is called."""
    refs = [await spawn(f"counter-{number}") for number in numbers]
    check(f"first replies of {contender.name}", {await contender.add(ref, 0) for ref in refs}, {0})
    return refs


WORKLOADS: dict[str, Workload] = {
    ONE: calls,
    HUNDRED: partial(calls, askers=100),
    ACTORS: calls_from_actors,
    SUSPENDING: partial(calls, slowly=True),
    TELLS: tells,
    SPAWNS: spawns,
}


async def sample_size(workload: Workload, contender: Contender) -> int:
    """Rates differ a hundredfold, so contenders get the same time and not the same count."""
    if workload is spawns:
        return SPAWNED
    rate = max([await workload(contender, FEWEST) for _ in range(3)])
    return max(FEWEST, int(round(rate * SAMPLE_SECONDS, -2)))


async def measure(contenders: list[Contender], quick: bool) -> Rates:
    rates = {}
    for name, workload in WORKLOADS.items():
        samplers = {
            each.name: partial(
                workload, each, FEWEST if quick else await sample_size(workload, each)
            )
            for each in contenders
        }
        rates[name] = await interleave(samplers, 1 if quick else ROUNDS)
    return rates


def idle_bytes(module: str, index: int, quick: bool) -> float:
    """The growth of resident memory, which counts native heaps and threads' stacks too.

    It needs a fresh process. A first batch of actors pays the one-off costs, and uses up the
    memory that imports left free.
    """
    import psutil

    contender = peers.load(module)[index]
    count = FEWEST if quick else IDLE_THREADS if contender.threaded else IDLE_ACTORS

    async def resident() -> int:
        await asyncio.sleep(0.05)
        gc.collect()
        return psutil.Process().memory_info().rss

    async def growth() -> float:
        async with contender.system() as spawn:
            refs = await started(contender, spawn, range(count, count + count // 4))
            before = await resident()
            refs += await started(contender, spawn, range(count))
            return (await resident() - before) / count

    return uvloop.run(growth())


def idle_memory(modules: dict[str, list[Contender]], quick: bool) -> Finding:
    if not find_spec("psutil"):
        return Skipped("idle memory", "psutil is not installed")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        rows = {
            contender.name: [fresh.submit(idle_bytes, module, index, quick).result()]
            for module, contenders in modules.items()
            for index, contender in enumerate(contenders)
            if contender.name != BETWEEN_DOMAINS
        }
    return Table("idle_memory", "An idle actor, with its name and ref", ["resident bytes"], rows)


def tables(rates: Rates) -> Iterator[Table]:
    names = sorted(rates[ONE], key=lambda name: -median(rates[ONE][name]))
    rows = {name: [Figure.of(each[name]) for each in rates.values()] for name in names}
    chart = Chart([ONE, ACTORS, TELLS])
    yield Table("calls", "Operations a second", list(rates), rows, chart)
    ratios = {
        name: [Figure.ratio(each[UNKNOT], each[name]) for each in rates.values()]
        for name in names
        if name not in (UNKNOT, BETWEEN_DOMAINS)
    }
    yield Table("call_ratios", "unknot's rate as a multiple of each other's", list(rates), ratios)


def run(quick: bool) -> Iterator[Finding]:
    modules, skipped = peers.installed()
    yield from skipped
    contenders = [each for module in modules.values() for each in module]
    gc.freeze()  # or each full collection would charge a contender for the others' imports
    rates = uvloop.run(measure(contenders, quick))
    yield from tables(rates)
    yield idle_memory(modules, quick)
