"""Runs beside DBOS and LangGraph, the cost of resuming and of waiting, and what others pay."""

import asyncio
import itertools
import os
import sys
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter, process_time
from types import ModuleType

import uvloop
from msgspec.structs import replace

from benchmarks.harness import Cell, Figure, Finding, Skipped, Table, check, interleave
from benchmarks.memory import resident_bytes
from benchmarks.run_peers import PAGE
from benchmarks.run_peers import unknot as ours
from tests.support import postgres_server
from unknot import Run, start
from unknot.storage.opening import store_at
from unknot.storage.rows import Row

RELEASE = Path(sys.prefix, "releases", "7639512", "lib")
STEPS = 25
ROWS_A_PAGE = 10_000
WITHOUT_RUNS = {
    "an ask": ("ask", 5000),
    "an ask across domains": ("across", 1000),
    "a durable turn, 1 key": ("turn", 100),
    "a durable turn, 100 keys": ("turns", 10),
}
"""For each row: its work in `benchmarks.no_runs`, and the calls to each actor in a sample."""

_numbers = itertools.count()


async def steps_a_second(run: Callable[[str, int], Awaitable[int]], runs: int, steps: int) -> float:
    """From the start of the first run to the result of the last."""
    began = perf_counter()
    lengths = await asyncio.gather(*(run(str(next(_numbers)), steps) for _ in range(runs)))
    seconds = perf_counter() - began
    check("the runs' results", lengths, [steps * len(PAGE)] * runs)
    return runs * steps / seconds


async def beside_peers(name: str, stores: dict[ModuleType, str], quick: bool) -> Table:
    async with AsyncExitStack() as running:
        enter = running.enter_async_context
        runners = {peer.NAME: await enter(peer.runs(store)) for peer, store in stores.items()}

        async def rates(runs: int, rounds: int) -> dict[str, list[float]]:
            sample = partial(steps_a_second, runs=runs, steps=2 if quick else STEPS)
            samplers = {peer: partial(sample, run) for peer, run in runners.items()}
            return await interleave(samplers, 1 if quick else rounds)

        one, many = await rates(1, rounds=15), await rates(3 if quick else 100, rounds=3)
    times = {peer: [1000 / rate for rate in one[peer]] for peer in runners}
    rows: dict[str, list[Cell]] = {
        peer: [Figure.of(many[peer]), Figure.of(times[peer])] for peer in runners
    }
    for peer in list(runners)[1:]:
        rows[f"unknot × {peer}"] = [
            Figure.ratio(each[ours.NAME], each[peer]) for each in (many, times)
        ]
    title = f"Runs of {STEPS} steps with results of 1 kB, each synced to {name}"
    return Table(f"runs-{name.lower()}", title, ["steps/s, 100 runs", "ms a step, 1 run"], rows)


async def leave_waiting(store: str, key: str, steps: int) -> None:
    async with ours.agents(store) as agent:
        ours.Agent.reached_its_wait = 0.0
        await start(agent(key).work, id="job")(steps, True)
        await until_it_waits()


async def until_it_waits() -> None:
    while not ours.Agent.reached_its_wait:  # noqa: ASYNC110 - the handler takes the time itself
        await asyncio.sleep(0.002)


async def resuming(folder: Path, quick: bool) -> Table:
    cpu: dict[str, list[float]] = {}

    async def resume(label: str, store: str) -> float:
        async with ours.agents(store) as agent:
            ours.Agent.reached_its_wait, fetched = 0.0, ours.counts["fetched"]
            began, cpu_began = perf_counter(), process_time()
            await asyncio.gather(until_it_waits(), agent("long").wake())
            cpu.setdefault(label, []).append(1000 * (process_time() - cpu_began))
            check("steps that ran again", ours.counts["fetched"] - fetched, 0)
            return 1000 * (ours.Agent.reached_its_wait - began)

    samplers = {}
    for steps in (2, 20) if quick else (1000, 10_000):
        label, store = f"{steps:,} steps", str(folder / f"resume-{steps}.db")
        await leave_waiting(store, "long", steps)
        samplers[label] = partial(resume, label, store)
    wall = await interleave(samplers, 1 if quick else 9)
    columns = wall, {label: samples[1:] for label, samples in cpu.items()}
    short, long = samplers
    rows: dict[str, list[Cell]] = {
        label: [Figure.of(each[label]) for each in columns] for label in samplers
    }
    rows[f"{long} × {short}"] = [Figure.ratio(each[long], each[short]) for each in columns]
    return Table("runs-resume", "A run is resumed from SQLite", ["ms", "ms of CPU"], rows)


async def fill(path: Path, count: int) -> None:
    """`count` runs that wait for a signal, copied from what a real one left in its store."""
    await leave_waiting(str(path.with_suffix(".seed")), "seed", 0)
    seed, store = store_at(path.with_suffix(".seed")), store_at(path)
    await seed.open(), await store.open()
    tables = seed.scan(["states", "entries", "receipts", "pending"])
    receipt, call = [row async for page in tables for row in page]

    async def pages() -> AsyncIterator[list[Row]]:
        addresses = (f"home/agent/{number:07}" for number in range(count))
        while page := list(itertools.islice(addresses, ROWS_A_PAGE)):
            yield [replace(receipt, address=each) for each in page]
            yield [replace(call, id=each, sender=each) for each in page]

    await store.fill(pages())
    await seed.close(), await store.close()


def wake_one(path: Path, number: int, stays: float) -> tuple[float, float]:
    """The milliseconds from a start until a signalled run has ended, and the MiB a little later."""

    async def serve() -> tuple[float, float]:
        began = perf_counter()
        async with ours.agents(path) as agent:
            run = Run(agent(f"{number:07}").work, "job")
            await run.signal("go", 7)
            check("the result of a woken run", await run.result(), 7)
            seconds = perf_counter() - began
            await asyncio.sleep(stays)
            return 1000 * seconds, resident_bytes() / 2**20

    return uvloop.run(serve())


def waiting(folder: Path, quick: bool) -> Table:
    fresh = partial(ProcessPoolExecutor, 1, get_context("forkserver"), max_tasks_per_child=1)
    rows: dict[str, list[Cell]] = {}
    for count in (10,) if quick else (1000, 1_000_000):
        uvloop.run(fill(path := folder / f"waiting-{count}.db", count))
        with fresh() as process:
            wake = partial(wake_one, path, stays=0 if quick else 2)
            samples = list(process.map(wake, range(1 if quick else 3)))
        rows[f"{count:,} runs"] = [Figure.of(list(each)) for each in zip(*samples, strict=True)]
    title = "A process starts on a store of waiting runs"
    return Table("runs-waiting", title, ["ms until one has ended", "MiB"], rows)


@asynccontextmanager
async def app_without_runs(store: Path, library: Path | None) -> AsyncIterator[Process]:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "benchmarks.no_runs", store),
        stdin=PIPE,
        stdout=PIPE,
        cwd=Path(__file__).parents[2],
        env=os.environ | ({"PYTHONPATH": str(library)} if library else {}),
    )
    try:
        source = Path((await process.stdout.readline()).decode())
        check("whether it is the release", source.is_relative_to(RELEASE), library is not None)
        yield process
    finally:
        await process.communicate(b"")


async def without_runs(folder: Path, quick: bool) -> Table:
    async def sample(app: Process, work: str, count: int) -> float:
        app.stdin.write(f"{work} {2 if quick else count}\n".encode())
        return float(await app.stdout.readline())

    rows: dict[str, list[Cell]] = {}
    async with (
        app_without_runs(folder / "now.db", None) as now,
        app_without_runs(folder / "then.db", RELEASE) as then,
    ):
        for label, work in WITHOUT_RUNS.items():
            samplers = {"now": partial(sample, now, *work), "then": partial(sample, then, *work)}
            cpu = await interleave(samplers, 1 if quick else 41)
            rows[label] = [*map(Figure.of, cpu.values()), Figure.ratio(*cpu.values())]
    columns = ["µs of CPU", "in 0.2.0", "× 0.2.0"]
    return Table("runs-unused", "A call in an app with no runs", columns, rows)


def throughput(folder: Path, quick: bool) -> Iterator[Finding]:
    peers = [ours]
    for name in "dbos", "langgraph":
        try:
            peers.append(import_module(f"benchmarks.run_peers.{name}"))
        except ModuleNotFoundError as error:
            yield Skipped(f"runs in {name}", f"{error.name} is not installed")
    files = {peer: str(folder / f"{peer.NAME}.db") for peer in peers}
    yield uvloop.run(beside_peers("SQLite", files, quick))
    if postgres_server.PROGRAM is None:
        yield Skipped("runs on Postgres", postgres_server.MISSING)
    elif not find_spec("asyncpg"):
        yield Skipped("runs on Postgres", 'needs an extra: pip install ".[postgres]"')
    else:
        with postgres_server.PostgresServer() as postgres:
            yield uvloop.run(beside_peers("Postgres", dict.fromkeys(peers, postgres.url()), quick))


def run(quick: bool) -> Iterator[Finding]:
    # Not the system's temporary folder, which may be in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as name:
        folder = Path(name).resolve()
        yield from throughput(folder, quick)
        yield uvloop.run(resuming(folder, quick))
        yield waiting(folder, quick)
        if RELEASE.exists():
            yield uvloop.run(without_runs(folder, quick))
        else:
            yield Skipped("an app with no runs", "needs the last release: `make released`")
