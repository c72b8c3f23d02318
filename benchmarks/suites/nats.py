"""Calls and knots between processes, beside bare nats-py `request()` and casty."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from functools import partial
from importlib.util import find_spec
from statistics import median
from time import perf_counter

import uvloop

from benchmarks.harness import Chart, Figure, Finding, Skipped, Table, check, interleave
from benchmarks.peers import UNKNOT
from benchmarks.peers.unknot import Counter
from tests.support import nats_server

BARE, CASTY = "bare nats-py request()", "casty, direct TCP"
RATE, LATENCY = "100 in flight, calls/s", "one at a time, median µs"
IN_FLIGHT = 100
ROUNDS, SAMPLE_SECONDS, KNOTS = 9, 0.15, 9

QUIET, FLOODED = "no other calls", "100 calls in flight on one link"
FLOODS = {  # how many of the three domains flood the next, and with how many calls in flight
    QUIET: (0, 0),
    FLOODED: (1, IN_FLIGHT),
    "1,000 calls in flight on one link": (1, 1000),
    "100 calls in flight on each link": (3, IN_FLIGHT),
}

Add = Callable[[int], Awaitable[int]]
Samples = dict[str, list[float]]


async def throughput(name: str, add: Add, seconds: float) -> float:
    async def ask() -> list[int]:
        totals = []
        while perf_counter() < began + seconds or not totals:
            totals.append(await add(1))
        return totals

    before, began = await add(0), perf_counter()
    replies = await asyncio.gather(*(ask() for _ in range(IN_FLIGHT)))
    took = perf_counter() - began
    totals = sorted(itertools.chain(*replies))
    right = sum(total == expected for expected, total in enumerate(totals, before + 1))
    check(f"right replies from {name}", right, len(totals))
    return len(totals) / took


async def latency(name: str, add: Add, seconds: float) -> float:
    """The median, in µs."""
    total, times, end = await add(0), [], perf_counter() + seconds
    while (began := perf_counter()) < end or not times:
        found = await add(1)
        times.append(perf_counter() - began)
        check(f"the reply from {name}", found, total := total + 1)
    return 1e6 * median(times)


async def measure(url: str, with_casty: bool, quick: bool) -> tuple[Samples, Samples]:
    """Calls a second, and the time of a call or a knot, for each contender and each flood."""
    from benchmarks import remote  # needs the `nats` extra

    rounds, seconds, knots = (1, 0.01, 1) if quick else (ROUNDS, SAMPLE_SECONDS, KNOTS)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        services = [partial(remote.served_domain, url, name) for name in remote.DOMAINS[1:]]
        services.append(partial(remote.bare_counter, url))
        await asyncio.gather(*(enter(remote.in_another_process(each)) for each in services))
        home = await enter(remote.running_domain(url, remote.DOMAINS[0]))
        adds: dict[str, Add] = {
            UNKNOT: home.ref(Counter, f"{remote.DOMAINS[1]}/counter").add,
            BARE: await enter(remote.bare_add(url)),
        }
        if with_casty:
            from benchmarks.peers import casty

            address = await enter(remote.in_another_process(casty.loopback_node))
            adds[CASTY] = await enter(casty.remote_add(address))

        async def knot_time(name: str) -> float:
            async with remote.flooding(home, *FLOODS[name]) as flood_rates:
                count = knots if name in (QUIET, FLOODED) else min(knots, 3)  # these are slow
                times = [await remote.break_knot(home) for _ in range(count)]
            check("floods that flowed", sum(rate > 0 for rate in flood_rates), FLOODS[name][0])
            rates.setdefault(name, []).append(sum(flood_rates))
            return median(times)

        def each(workload: Callable[[str, Add, float], Awaitable[float]]) -> dict:
            return {name: partial(workload, name, add, seconds) for name, add in adds.items()}

        rates = await interleave(each(throughput), rounds)
        # Bare latency is what a knot's time is read against, so both are taken in the same rounds.
        times = await interleave(
            each(latency) | {name: partial(knot_time, name) for name in FLOODS}, rounds
        )
    return rates, times


def run(quick: bool) -> Iterator[Finding]:
    if nats_server.PROGRAM is None:
        yield Skipped("nats", nats_server.MISSING)
        return
    if not find_spec("nats"):
        yield Skipped("nats", 'needs the `nats` extra: pip install ".[nats]"')
        return
    if not (with_casty := find_spec("casty") is not None):
        yield Skipped("casty", "casty is not installed")
    with nats_server.NatsServer() as server:
        rates, times = uvloop.run(measure(server.url, with_casty, quick))
    yield from report(rates, times)


def report(rates: Samples, times: Samples) -> Iterator[Finding]:
    yield Table(
        "nats-calls",
        "Calls to another process, on loopback",
        [RATE, LATENCY],
        {
            name: [Figure.of(rates[name]), Figure.of(times[name])]
            for name in (UNKNOT, BARE, CASTY)
            if name in rates
        },
        Chart([RATE, LATENCY]),
    )
    yield Table(
        "nats-knots",
        "A knot across three processes, from its closing call to its victim's error",
        ["ms", "× with no other calls", "other calls/s"],
        {
            name: [
                Figure.of(times[name]),
                Figure.ratio(times[name], times[QUIET]),
                Figure.of(rates[name][1:]),
            ]
            for name in FLOODS
        },
    )
