"""Durable turns on SQLite beside casty, DBOS and a bare commit, and the start of a large store."""

import asyncio
import itertools
import resource
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from types import ModuleType

import uvloop
from msgspec.structs import replace

from benchmarks.durable_peers import unknot as ours
from benchmarks.harness import Figure, Finding, Skipped, Table, check, interleave
from unknot import Federation
from unknot.storage.opening import store_at
from unknot.storage.rows import Row

ROUNDS = 5
SAMPLE_SECONDS = 0.4
WIDTHS = {"1 key": 1, "100 keys": 100}
SMALL, LARGE = 1_000, 1_000_000
PAGE = 10_000
WORK = {
    "counters": ("Increments a second", ["unknot", "bare", "casty", "dbos"]),
    "carts": ("Turns a second on a list and a nested model", ["unknot_models", "casty"]),
}
"""For each kind of work: its title, and the modules that do it."""

Add = Callable[[str], Awaitable[int]]


class Sampler:
    """Increments a second, with one call in flight for each key."""

    def __init__(self, name: str, add: Add, keys: list[str], seconds: float) -> None:
        self._name, self._add, self._seconds = name, add, seconds
        self._totals = dict.fromkeys(keys, 0)

    async def __call__(self) -> float:
        before, began = sum(self._totals.values()), perf_counter()
        await asyncio.gather(*(self._keep_adding(key, began) for key in self._totals))
        return (sum(self._totals.values()) - before) / (perf_counter() - began)

    async def _keep_adding(self, key: str, began: float) -> None:
        while True:
            self._totals[key] += 1
            check(f"the total from {self._name}", await self._add(key), self._totals[key])
            if perf_counter() - began > self._seconds:
                return


async def measure(work: str, peers: list[ModuleType], folder: Path, quick: bool) -> dict[str, dict]:
    seconds, rounds = (0.01, 1) if quick else (SAMPLE_SECONDS, ROUNDS)
    rates = {}
    async with AsyncExitStack() as running:
        adders = {}
        for index, peer in enumerate(peers):
            opened = getattr(peer, work)(folder / f"{work}-{index}.db")
            adders[peer.NAME] = await running.enter_async_context(opened)
        for label, width in WIDTHS.items():
            keys = [f"{width}-{number}" for number in range(width)]
            samplers = {name: Sampler(name, add, keys, seconds) for name, add in adders.items()}
            rates[label] = await interleave(samplers, rounds)
    return rates


def throughput(work: str, folder: Path, quick: bool) -> Iterator[Finding]:
    title, names = WORK[work]
    peers = []
    for name in names:
        try:
            peers.append(import_module(f"benchmarks.durable_peers.{name}"))
        except ModuleNotFoundError as error:
            yield Skipped(f"durable {work} in {name}", f"{error.name} is not installed")
    rates = uvloop.run(measure(work, peers, folder, quick))
    rows = {peer.NAME: [Figure.of(each[peer.NAME]) for each in rates.values()] for peer in peers}
    if "casty" in rows:
        ratios = [Figure.ratio(each[ours.NAME], each["casty"]) for each in rates.values()]
        rows["unknot × casty"] = ratios
    yield Table(f"durable-{work}", f"{title}, each synced to SQLite", list(rates), rows)


async def fill(path: Path, count: int) -> None:
    """`count` actors with a pending call each, copied from one that a real turn wrote."""
    async with Federation(store=path.with_suffix(".seed")) as federation:
        home = await federation.domain("home")
        await home.host(ours.Counter, "counter")
        first = home.ref(ours.Counter, "home/counter/0")
        await first.add(), await first.add_tomorrow()
    seed, store = store_at(path.with_suffix(".seed")), store_at(path)
    await seed.open(), await store.open()
    state, call = [row async for page in seed.scan(["states", "pending"]) for row in page]

    async def pages() -> AsyncIterator[list[Row]]:
        addresses = (f"home/counter/{number:07}" for number in range(count))
        while page := list(itertools.islice(addresses, PAGE)):
            yield [replace(state, address=each) for each in page]
            yield [replace(call, id=each, sender=each, target=each) for each in page]

    await store.fill(pages())
    await seed.close(), await store.close()


def start_up(path: Path) -> tuple[float, float]:
    """The milliseconds until the first reply, and the process's peak MiB a second later."""

    async def serve() -> float:
        began = perf_counter()
        async with ours.counters(path) as add:
            check("a stored total is there", await add("0000007") > 1, True)
            seconds = perf_counter() - began
            await asyncio.sleep(1)
        return seconds

    seconds = uvloop.run(serve())
    unit = 1 if sys.platform == "darwin" else 1024
    return 1000 * seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def scale(folder: Path, quick: bool) -> Iterator[Finding]:
    # A forked process would start with this one's peak memory as its own.
    fresh = partial(ProcessPoolExecutor, 1, get_context("forkserver"), max_tasks_per_child=1)
    rows = {}
    for count in (10, 100) if quick else (SMALL, LARGE):
        uvloop.run(fill(path := folder / f"store-{count}.db", count))
        with fresh() as process:
            samples = list(process.map(start_up, [path] * (1 if quick else 3)))
        rows[f"{count:,} of each"] = [Figure.of(list(each)) for each in zip(*samples, strict=True)]
    columns = ["ms to the first reply", "peak MiB"]
    yield Table("durable-scale", "A store of actors and pending calls starts", columns, rows)


def run(quick: bool) -> Iterator[Finding]:
    # Not the system's temporary folder, which may be in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder:
        for work in WORK:
            yield from throughput(work, Path(folder).resolve(), quick)
        yield from scale(Path(folder).resolve(), quick)
