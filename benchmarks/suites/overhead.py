"""What detection and tickets cost traffic that never deadlocks."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from functools import partial
from time import perf_counter

from msgspec import Struct

import unknot
from benchmarks.harness import Cell, Chart, Figure, Finding, Table, check, interleave
from unknot import Actor, Federation, Recovery, tell
from unknot.testing import simulate

MODES = ("off", "detect", "ticketed", "coordinated")
COLUMNS = ["calls/s", "against off", "p50, µs", "p99, µs", "control messages per 100 calls"]
TICK = 0.001


class Workload(Struct, frozen=True):
    """Askers in the domain `front` call a pipeline with one actor in each of `homes`."""

    homes: dict[str, int]
    """Each actor's domain, and its slots."""
    askers: int
    requests: int
    pause: float | None = None
    """How long the last actor suspends, while those before it are blocked with calls queued."""


# Only a turn that queues is worth a probe. The slots narrow, so turns queue at every later stage.
PIPELINE = {"front": 20, "alpha": 4, "beta": 2, "gamma": 1}
WORKLOADS = {
    "one asker": Workload({"front": 1}, 1, 5000),
    "100 askers": Workload({"front": 1}, 100, 10_000),
    "100 askers in another domain": Workload({"alpha": 1}, 100, 2000),
    "pipeline over four domains": Workload(PIPELINE, 20, 300, pause=0.0),
    "pipeline blocked for 4 ms": Workload(PIPELINE, 20, 200, pause=0.004),
}


class Counter(Actor):
    def __init__(self) -> None:
        self._total = 0

    async def add(self, amount: int) -> int:
        self._total += amount
        return self._total


class SlowCounter(Counter):
    def __init__(self, pause: float) -> None:
        super().__init__()
        self._pause = pause

    async def add(self, amount: int) -> int:
        await asyncio.sleep(self._pause)
        return await super().add(amount)


class Stage(Actor):
    def __init__(self, following: str) -> None:
        self._address = following

    async def on_start(self) -> None:
        self._following = self.ref(Counter, self._address)

    async def add(self, amount: int) -> int:
        return await self._following.add(amount)


class Traffic:
    """One workload on one federation, and what its rounds have measured."""

    def __init__(self, federation: Federation, workload: Workload) -> None:
        self._federation, self._workload = federation, workload
        self._total = 0
        self.p50: list[float] = []
        self.p99: list[float] = []
        self.messages: list[int] = []

    async def start(self) -> None:
        homes, pause = self._workload.homes, self._workload.pause
        names = dict.fromkeys(("front", *homes))
        domains = {name: await self._federation.domain(name) for name in names}
        factory = Counter if pause is None else partial(SlowCounter, pause)
        for home, slots in reversed(homes.items()):
            await domains[home].spawn(factory, "stage", concurrency=slots)
            factory = partial(Stage, f"{home}/stage")
        self._entry = domains["front"].ref(Counter, f"{next(iter(homes))}/stage")

    async def round(self) -> float:
        """Calls a second. A request makes one call for each stage."""
        workload, replies, latencies = self._workload, [], []

        async def ask() -> None:
            for _ in range(workload.requests // workload.askers):
                sent = perf_counter()
                replies.append(await self._entry.add(1))
                latencies.append(perf_counter() - sent)

        before, began = self._messages(), perf_counter()
        await asyncio.gather(*(ask() for _ in range(workload.askers)))
        seconds = perf_counter() - began
        first, self._total = self._total + 1, self._total + workload.requests
        check("replies", sorted(replies), list(range(first, self._total + 1)))
        latencies.sort()
        self.p50.append(1e6 * percentile(latencies, 0.5))
        self.p99.append(1e6 * percentile(latencies, 0.99))
        self.messages.append(self._messages() - before)
        return workload.requests * len(workload.homes) / seconds

    def messages_per_100_calls(self) -> float:
        """Over all rounds but the first, which warms up."""
        rounds, workload = self.messages[1:], self._workload
        return 100 * sum(rounds) / (len(rounds) * workload.requests * len(workload.homes))

    def _messages(self) -> int:
        counters = self._federation.snapshot().counters
        check("deadlocks in healthy traffic", counters.deadlocks_broken + counters.escalations, 0)
        return counters.control_messages


def percentile(ordered: list[float], share: float) -> float:
    return ordered[int(share * len(ordered))]


async def compare(workload: Workload, rounds: int) -> dict[str, list[Cell]]:
    async with AsyncExitStack() as stack:
        traffic = {}
        for mode in MODES:
            federation = await stack.enter_async_context(Federation(recovery=Recovery(mode)))
            traffic[mode] = Traffic(federation, workload)
            await traffic[mode].start()
        contenders = {mode: traffic[mode].round for mode in MODES}
        if workload.pause:
            rates = await side_by_side(contenders, min(rounds, 5))
        else:
            rates = await interleave(contenders, rounds)
    return {
        mode: [
            Figure.of(rates[mode]),
            Figure.ratio(rates[mode], rates["off"]),
            Figure.of(traffic[mode].p50[1:]),
            Figure.of(traffic[mode].p99[1:]),
            traffic[mode].messages_per_100_calls(),
        ]
        for mode in MODES
    }


async def side_by_side(
    contenders: dict[str, Callable[[], Awaitable[float]]], rounds: int
) -> dict[str, list[float]]:
    """For work that mostly sleeps. Taking turns would leave each pipeline idle most of the time."""

    async def repeat(contender: Callable[[], Awaitable[float]]) -> list[float]:
        return [await contender() for _ in range(rounds + 1)][1:]

    samples = await asyncio.gather(*map(repeat, contenders.values()))
    return dict(zip(contenders, samples, strict=True))


async def slow_pipeline(pause: float, requests: int, federation: Federation) -> list[Cell]:
    traffic = Traffic(federation, Workload(PIPELINE, 20, requests, pause))
    await traffic.start()
    await traffic.round()
    (messages,) = traffic.messages
    return [100 * messages / (requests * len(PIPELINE)), messages / (requests * pause)]


async def timer_delays(senders: int, one_way: bool, seconds: float) -> list[Cell]:
    async with Federation() as federation:
        counter = await (await federation.domain("front")).spawn(Counter, "counter")
        send = partial(tell, counter.add) if one_way else counter.add
        end, delays = perf_counter() + seconds, []

        async def saturate() -> int:
            sent = 0
            while perf_counter() < end:
                await send(1)
                sent += 1
            return sent

        async def tick() -> None:
            while (set_at := perf_counter()) < end or not delays:
                await asyncio.sleep(TICK)
                delays.append(1000 * max(0.0, perf_counter() - set_at - TICK))

        _, *sent = await asyncio.gather(tick(), *(saturate() for _ in range(senders)))
        check("messages handled", await counter.add(0), sum(sent))
    delays.sort()
    return [len(delays) / seconds, percentile(delays, 0.5), percentile(delays, 0.99), delays[-1]]


def healthy_traffic(quick: bool) -> Iterator[Finding]:
    rows = {}
    for name, workload in WORKLOADS.items():
        if quick:
            workload = Workload(workload.homes, workload.askers, workload.askers, workload.pause)
        by_mode = unknot.run(compare, workload, 1 if quick else 151)
        rows |= {f"{name}, {mode}": cells for mode, cells in by_mode.items()}
    chart = Chart(["against off"], omit=", off")
    yield Table("overhead", "Healthy traffic in each recovery mode", COLUMNS, rows, chart)


def run(quick: bool) -> Iterator[Finding]:
    yield from healthy_traffic(quick)

    rows = {
        f"{1000 * pause:,g} ms": simulate(partial(slow_pipeline, pause, 20 if quick else 2000))
        for pause in ([0.05] if quick else [0.01, 0.05, 0.25, 1.0])
    }
    title = "Probes of a saturated pipeline by the time its last actor takes, in virtual time"
    yield Table("overhead-slow", title, [COLUMNS[-1], "control messages/s"], rows)

    rows = {
        f"{kind}, {senders} at once": unknot.run(
            timer_delays, senders, kind == "tells", 0.03 if quick else 0.75
        )
        for kind in ("asks", "tells")
        for senders in (1, 100)
    }
    columns = ["firings/s", "p50 delay, ms", "p99 delay, ms", "longest delay, ms"]
    yield Table("overhead-timer", "A 1 ms timer while calls saturate the loop", columns, rows)
