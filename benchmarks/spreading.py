"""What the `nodes` suite measures. The caller is a client here, and two processes run the nodes."""

import asyncio
import itertools
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import asyncpg
from msgspec import msgpack

from benchmarks.harness import Cell, Figure, Table, check, interleave
from benchmarks.node import Blocking, Host, Plain, Stored, host
from tests.support.nats_server import NatsServer
from unknot import Federation
from unknot.core.shares import PARTITIONS, Shares
from unknot.transport.nats import NatsTransport

HANDLER_SECONDS = 0.002
PROCESSES = "caller", "nodes", "NATS", "Postgres"
BUSY_KEYS, REST_SECONDS = 32, 0.02
"""In a move, each of these keys is called again this long after each answer."""

_STATEMENTS = """SELECT coalesce(sum(calls), 0)::bigint FROM pg_stat_statements
    WHERE query LIKE '%unknot.%'"""
_CONNECTIONS = "SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'"

Sample = dict[str, float]


class Sizes(NamedTuple):
    rounds: int
    seconds: float
    """Of one sample."""
    idle_seconds: float
    keys: int
    """Active while nodes join and leave."""
    most_moving: int
    idle_keys: int
    most_idle: int


FULL, QUICK = Sizes(7, 0.1, 2, 2000, 4, 5000, 32), Sizes(1, 0.01, 0.1, 50, 2, 50, 2)


def cpu_seconds(pid: int) -> float:
    """Of all its threads. The clock ticks of /proc/PID/stat are too coarse for short samples."""
    total = 0
    for path in Path(f"/proc/{pid}/task").glob("*/schedstat"):
        with suppress(OSError):  # it has just ended
            total += int(path.read_text().split()[0])
    return total / 1e9


def column(samples: list[Sample], *names: str) -> list[float]:
    return [sum(sample[name] for name in names) for sample in samples]


async def on_each(calls: Iterable[Callable[[], Awaitable[Any]]]) -> list[Any]:
    calls, replies = iter(calls), []
    while some := list(itertools.islice(calls, 200)):
        replies += await asyncio.gather(*(call() for call in some))
    return replies


class Bench:
    def __init__(self, client: Any, hosts: list[Host], nats: int, db: Any, sizes: Sizes) -> None:
        self.client, self.hosts, self.db, self.sizes = client, hosts, db, sizes
        self._nats = nats
        self._totals: Counter[str] = Counter()
        self._places: dict[str, Host] = {}

    async def start(self, domain: str, number: int, how: str = "spread") -> None:
        """A domain's nodes go to the two processes in turn."""
        self._places[label := f"{domain}-{number}"] = place = self.hosts[number % 2]
        await place.do(f"{how} {domain} {label}")

    async def stop(self, label: str) -> None:
        await self._places.pop(label).do(f"stop {label}")

    async def stop_all(self) -> None:
        for label in list(self._places):
            await self.stop(label)

    async def until_even(self, domain: str, nodes: int) -> None:
        query = "SELECT shares FROM unknot.leases WHERE domain = $1"
        async with asyncio.timeout(60):
            while True:
                shares = msgpack.decode(await self.db.fetchval(query, domain), type=Shares)
                counts = Counter(shares.owners).values()
                if len(counts) == nodes and max(counts) - min(counts) <= 1:
                    return
                await asyncio.sleep(0.05)

    def keys(self, domain: str, kind: type, count: int) -> list[Any]:
        name = kind.__name__.lower()
        return [self.client.ref(kind, f"{domain}/{name}/{key}") for key in range(count)]

    async def add(self, ref: Any, seconds: float = 0) -> str:
        """Returns the node. A call that was lost or ran twice shows in the key's total."""
        total, node = await ref.add(seconds)
        self._totals[ref.address] += 1
        check(ref.address, total, self._totals[ref.address])
        return node

    async def used(self, work: Awaitable[Any]) -> Sample:
        """The seconds that it takes, each process's seconds of CPU, and the store's statements."""
        backends = "SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()"
        pids = [os.getpid()], [each.pid for each in self.hosts], [self._nats]
        pids += ([row[0] for row in await self.db.fetch(backends)],)
        statements = await self.db.fetchval(_STATEMENTS)
        before = {pid: cpu_seconds(pid) for pid in reversed([*itertools.chain(*pids)])}
        began = perf_counter()
        await work
        used = {"seconds": perf_counter() - began}
        for name, group in zip(PROCESSES, pids, strict=True):
            used[name] = sum(max(0, cpu_seconds(pid) - before[pid]) for pid in group)
        return used | {"statements": await self.db.fetchval(_STATEMENTS) - statements}

    async def load(self, refs: list[Any], in_flight: int, burn: float, seconds: float) -> Sample:
        """What `used` gives, for one call. Each caller goes round keys of its own."""
        times: list[float] = []

        async def call(own: list[Any], end: float) -> None:
            for ref in itertools.cycle(own):
                began = perf_counter()
                await self.add(ref, burn)
                times.append((now := perf_counter()) - began)
                if now > end:
                    return

        async def call_all() -> None:
            end = perf_counter() + seconds
            await asyncio.gather(*(call(refs[at::in_flight], end) for at in range(in_flight)))

        used = await self.used(call_all())
        return {name: each / len(times) for name, each in used.items()} | {"median": median(times)}

    async def compare(
        self, keys: dict[str, list[Any]], in_flight: int, burn: float = 0, longer: int = 1
    ) -> dict[str, Any]:
        await on_each(partial(self.add, ref) for refs in keys.values() for ref in refs)
        settings = in_flight, burn, longer * self.sizes.seconds
        loads = {name: partial(self.load, refs, *settings) for name, refs in keys.items()}
        return await interleave(loads, self.sizes.rounds)


def micros(samples: list[Sample], *names: str) -> Figure:
    return Figure.of([1e6 * each for each in column(samples, *names)])


def rate(samples: list[Sample]) -> Figure:
    return Figure.of([1 / each for each in column(samples, "seconds")])


async def two_nodes(bench: Bench) -> Table:
    rows: dict[str, list[Cell]] = {}
    for kind, suffix in (Plain, ""), (Stored, ", durable"), (Blocking, ", asleep"):
        keys = {
            "one node": bench.keys("one", kind, 128),
            "two nodes": bench.keys("two", kind, 128),
        }
        found = await bench.compare(keys, 32, HANDLER_SECONDS, longer=3)
        for name, samples in found.items():
            gain = Figure.ratio(column(found["one node"], "seconds"), column(samples, "seconds"))
            rows[name + suffix] = [rate(samples), gain, *(micros(samples, p) for p in PROCESSES)]
    columns = ["calls/s", "× one node", *(f"{name}, µs of CPU" for name in PROCESSES)]
    return Table(
        "nodes-gain", "Handlers that hold the loop for 2 ms, 32 calls in flight", columns, rows
    )


async def known_owner(bench: Bench) -> Table:
    rows: dict[str, list[Cell]] = {}
    keys = {name: bench.keys(name, Plain, 200) for name in ("ordinary", "one")}
    for label, in_flight, time in ("one at a time", 1, "median"), ("100 in flight", 100, "seconds"):
        found = await bench.compare(keys, in_flight)
        for unit, names in ("µs", [time]), ("µs of CPU", PROCESSES[:3]):
            ratio = Figure.ratio(column(found["one"], *names), column(found["ordinary"], *names))
            rows[f"{label}, {unit}"] = [*(micros(each, *names) for each in found.values()), ratio]

    def inside(refs: list[Any]) -> Awaitable[float]:
        asker, other = (bench.client.ref(Plain, f"{ref.address}-inside") for ref in refs[:2])
        return asker.ask_often(other.address, int(10_000 * bench.sizes.seconds))

    askers = {name: partial(inside, refs) for name, refs in keys.items()}
    ordinary, spread = (await interleave(askers, bench.sizes.rounds)).values()
    cells: list[Cell] = [Figure.of(ordinary), Figure.of(spread), Figure.ratio(spread, ordinary)]
    rows["between two actors of one node, µs of CPU"] = cells
    columns = ["ordinary", "spread", "× ordinary"]
    return Table("nodes-calls", "A call to a known owner", columns, rows)


async def commits(bench: Bench) -> Table:
    rows: dict[str, list[Cell]] = {}
    for count in 1, 10, 100:
        keys = {"one": bench.keys("one", Stored, count)}
        samples = (await bench.compare(keys, count))["one"]
        rows[f"{count} at once"] = [
            rate(samples),
            Figure.of([1 / each for each in column(samples, "statements")]),
            micros(samples, "nodes"),
            micros(samples, "Postgres"),
            Figure.of([1 / each for each in column(samples, "Postgres")]),
        ]
    columns = ["turns/s", "turns a statement", "node, µs of CPU", "Postgres, µs of CPU"]
    columns.append("turns/s for a core of Postgres")
    return Table("nodes-commits", "Durable turns on one node", columns, rows)


async def moves(bench: Bench) -> Table:
    refs = bench.keys("moving", Stored, bench.sizes.keys)

    async def owners() -> list[str]:
        return await on_each(partial(bench.add, ref) for ref in refs)

    async def during(change: Callable[[], Awaitable[None]], nodes: int, least: float) -> list[Cell]:
        async def longest_call(ref: Any) -> float:
            longest = 0.0
            while not over.is_set():
                began = perf_counter()
                await bench.add(ref)
                longest = max(longest, perf_counter() - began)
                await asyncio.sleep(REST_SECONDS)
            return 1000 * longest

        before, over = await owners(), asyncio.Event()
        callers = asyncio.gather(*map(longest_call, refs[:BUSY_KEYS]))
        await change()
        await bench.until_even("moving", nodes)
        await asyncio.sleep(5 * bench.sizes.seconds)
        over.set()
        pauses, after = await callers, await owners()
        has_moved = [old != new for old, new in zip(before, after, strict=True)]
        cells: list[Cell] = [sum(has_moved), sum(has_moved) / (least * len(refs)) if least else ""]
        for wanted in True, False:
            some = [ms for ms, moved in zip(pauses, has_moved, strict=False) if moved == wanted]
            cells += [median(some), max(some)] if some else ["", ""]
        return cells

    await bench.start("moving", 0)
    rows = {"no change": await during(partial(asyncio.sleep, 0), 1, 0)}
    for nodes in range(2, bench.sizes.most_moving + 1):
        join = partial(bench.start, "moving", nodes - 1)
        rows[f"node {nodes} joins"] = await during(join, nodes, 1 / nodes)
    leave = partial(bench.stop, "moving-0")
    rows[f"one of {nodes} leaves"] = await during(leave, nodes - 1, 1 / nodes)
    columns = ["keys moved", "× the least share"]
    columns += [f"{who}, {what} ms" for who in ("moved", "others") for what in ("median", "worst")]
    title = f"The longest call to each busy key, while {len(refs):,} durable keys are active"
    return Table("nodes-moves", title, columns, rows)


async def idle(bench: Bench) -> Table:
    async def watch(nodes: int) -> list[Cell]:
        await bench.until_even("idle", nodes)
        await asyncio.sleep(sizes.idle_seconds / 3)
        used = await bench.used(asyncio.sleep(sizes.idle_seconds))
        each = {name: amount / used["seconds"] / nodes for name, amount in used.items()}
        connections = await bench.db.fetchval(_CONNECTIONS) / nodes
        return [each["statements"], 1000 * each["Postgres"], 1000 * each["nodes"], connections]

    sizes, rows = bench.sizes, {}
    await bench.start("idle", 0)
    for count in 10, sizes.idle_keys:
        await on_each(ref.add_tomorrow for ref in bench.keys("idle", Stored, count))
        rows[f"1 node, {count:,} keys"] = await watch(1)
    for number in range(1, sizes.most_idle):
        await bench.start("idle", number)
    label = f"{sizes.most_idle} nodes of {PARTITIONS // sizes.most_idle} partitions"
    rows[f"{label}, {sizes.idle_keys:,} keys"] = await watch(sizes.most_idle)
    columns = ["statements/s", "Postgres, ms of CPU/s", "node, ms of CPU/s", "connections"]
    title = "Each idle node, when every key has a call scheduled for tomorrow"
    return Table("nodes-idle", title, columns, rows)


async def measure(nats: NatsServer, store: str, quick: bool) -> list[Table]:
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        hosts = [await enter(host(nats.url, store)) for _ in range(2)]
        db = await asyncpg.connect(store)
        stack.push_async_callback(db.close)
        await db.execute("CREATE EXTENSION IF NOT EXISTS pg_stat_statements")
        federation = await enter(Federation(transport=NatsTransport(nats.url)))
        client = await federation.client("caller")
        bench = Bench(client, hosts, nats._process.pid, db, QUICK if quick else FULL)
        await bench.start("ordinary", 0, "ordinary")
        for domain, number in ("one", 0), ("two", 0), ("two", 1):
            await bench.start(domain, number)
        await bench.until_even("two", 2)
        tables = [await two_nodes(bench), await known_owner(bench), await commits(bench)]
        for part in moves, idle:
            await bench.stop_all()
            tables.append(await part(bench))
        return tables
