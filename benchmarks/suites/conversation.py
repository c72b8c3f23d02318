"""What a turn costs as its pydantic-ai history grows, on both stores and beside LangGraph."""

import asyncio
import resource
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from time import process_time
from types import ModuleType

from benchmarks.durable_peers import unknot_models as ours
from benchmarks.harness import Cell, Figure, Finding, Skipped, Table, check, interleave
from tests.support import postgres_server

SIZES, QUICK_SIZES = (10, 1_000, 10_000), (2, 4, 8)
ROUNDS = 5
TURNS_A_SAMPLE, SLOW_TURNS_A_SAMPLE = 20, 2

Say = Callable[[str, int, bool], Awaitable[int]]
Meter = Callable[[], Awaitable[int]]


@asynccontextmanager
async def meter_for(store: str) -> AsyncIterator[Meter]:
    """Counts bytes: those of Postgres's write-ahead log, or all that this process sends to disk."""

    async def to_disk() -> int:
        return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_oublock

    if "://" not in store:
        yield to_disk
        return
    connection = await import_module("asyncpg").connect(store)
    try:
        yield partial(connection.fetchval, "SELECT (pg_current_wal_insert_lsn() - '0/0')::int8")
    finally:
        await connection.close()


class Sampler:
    """The milliseconds of CPU for a turn that appends two messages. It also notes the KiB."""

    def __init__(self, say: Say, name: str, size: int, turns: int, meter: Meter) -> None:
        self._say, self._name, self._size, self._turns, self._meter = say, name, size, turns, meter
        self._key, self._length = "", 0
        self.kib: list[float] = []

    async def __call__(self) -> float:
        if not self._key or self._length > 1.25 * self._size:
            self._key = f"{self._name} {len(self.kib)}"
            self._length = await self._say(self._key, self._size, False)
        written, began = await self._meter(), process_time()
        for _ in range(self._turns):
            self._length += 2
            length = await self._say(self._key, 2, self._name.endswith("read"))
            check(f"the length of the history in {self._name}", length, self._length)
        spent = process_time() - began
        self.kib.append((await self._meter() - written) / 1024 / self._turns)
        return 1000 * spent / self._turns


async def measure(
    stores: list[str], langgraph: ModuleType | None, quick: bool
) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    """Each contender's samples of milliseconds, and of KiB. It takes a store for each framework."""
    sizes, rounds = (QUICK_SIZES, 1) if quick else (SIZES, ROUNDS)
    turns, slow_turns = (1, 1) if quick else (TURNS_A_SAMPLE, SLOW_TURNS_A_SAMPLE)
    async with AsyncExitStack() as running:
        enter = running.enter_async_context
        say, meter = await enter(ours.chats(stores[0])), await enter(meter_for(stores[0]))
        cases = [(f"{size:,}", say, size, turns) for size in sizes]
        cases += [(f"{size:,}, woken", partial(say, wakes=True), size, turns) for size in sizes]
        cases += [(f"{sizes[1]:,}, all read", say, sizes[1], slow_turns)]
        if langgraph:
            for name, state in ("default", langgraph.Whole), ("DeltaChannel", langgraph.Deltas):
                theirs = await enter(langgraph.chats(stores[1], state))
                cases += [(f"{sizes[1]:,}, LangGraph's {name}", theirs, sizes[1], slow_turns)]
        samplers = {name: Sampler(say, name, *rest, meter) for name, say, *rest in cases}
        milliseconds = await interleave(samplers, rounds)
    return milliseconds, {name: sampler.kib[1:] for name, sampler in samplers.items()}


def findings(
    store_name: str, stores: list[str], langgraph: ModuleType | None, quick: bool
) -> Iterator[Finding]:
    cpu, kib = asyncio.run(measure(stores, langgraph, quick))
    rows: dict[str, list[Cell]] = {
        name: [Figure.of(cpu[name]), Figure.of(kib[name])] for name in cpu
    }
    short, middle, long = (f"{size:,}" for size in (QUICK_SIZES if quick else SIZES))
    pairs = [(long, short), (f"{long}, woken", f"{short}, woken")]
    if langgraph:
        better = min((name for name in cpu if "LangGraph" in name), key=lambda n: median(cpu[n]))
        pairs += [(middle, better), (f"{middle}, all read", better)]
    for one, other in pairs:
        rows[f"{one} × {other}"] = [  # not every system counts what goes to disk
            Figure.ratio(each[one], each[other]) if all(each[other]) else "" for each in (cpu, kib)
        ]
    title = f"A turn that appends two messages to a history of this many, on {store_name}"
    yield Table(f"conversation-{store_name.lower()}", title, ["ms of CPU", "KiB written"], rows)


def run(quick: bool) -> Iterator[Finding]:
    try:
        langgraph = import_module("benchmarks.durable_peers.langgraph")
    except ModuleNotFoundError as error:
        langgraph = None
        yield Skipped("a conversation in LangGraph", f"{error.name} is not installed")
    # Not the system's temporary folder, which may be in memory, where nothing goes to disk.
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder:
        files = [str(Path(folder, name).resolve()) for name in ("ours.db", "theirs.db")]
        yield from findings("SQLite", files, langgraph, quick)
    if postgres_server.PROGRAM is None:
        yield Skipped("a conversation on Postgres", postgres_server.MISSING)
    elif not find_spec("asyncpg"):
        yield Skipped("a conversation on Postgres", 'needs an extra: pip install ".[postgres]"')
    else:
        with postgres_server.PostgresServer() as postgres:
            yield from findings("Postgres", [postgres.url()] * 2, langgraph, quick)
