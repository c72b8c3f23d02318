"""What calls cost while nobody watches, and under each way of watching them."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import unknot
from benchmarks.harness import Figure, Finding, Skipped, Table, check, interleave
from benchmarks.peers.unknot import Counter
from unknot import Federation
from unknot.journal import Journal

PLAIN, UNDONE, TRACES = "nobody watches", "tracing was on, and is off", "traces and metrics"
COLUMNS = {"one asker": (1, "home"), "100 askers": (100, "home"), "between domains": (100, "away")}


async def watchers(stack: AsyncExitStack, with_otel: bool) -> dict[str, Federation]:
    names = [PLAIN, "a subscriber", "a journal"] + ["metrics", UNDONE, TRACES] * with_otel
    federations = {name: await stack.enter_async_context(Federation()) for name in names}
    federations["a subscriber"].subscribe([].append)
    path = Path(stack.enter_context(TemporaryDirectory()), "run.jsonl")
    await stack.enter_async_context(Journal(federations["a journal"], path))
    if with_otel:
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from opentelemetry.sdk.trace import TracerProvider

        from unknot.otel import instrument

        meters = MeterProvider([InMemoryMetricReader()])
        watch = partial(instrument, tracer_provider=TracerProvider(), meter_provider=meters)
        watch(federations["metrics"], traces=False)
        watch(federations[UNDONE])()
        watch(federations[TRACES])
    return federations


async def rate(ref: Counter, askers: int, count: int) -> float:
    async def ask() -> None:
        for _ in range(count // askers):
            await ref.add(1)

    before, began = await ref.add(0), perf_counter()
    await asyncio.gather(*(ask() for _ in range(askers)))
    seconds = perf_counter() - began
    check("calls handled", await ref.add(0) - before, count)
    return count / seconds


async def measure(with_otel: bool, count: int, rounds: int) -> list[dict[str, list[float]]]:
    async with AsyncExitStack() as stack:
        refs = {}
        for name, federation in (await watchers(stack, with_otel)).items():
            domains = {each: await federation.domain(each) for each in ("home", "away")}
            await domains["home"].spawn(Counter, "counter")
            refs[name] = {each: it.ref(Counter, "home/counter") for each, it in domains.items()}
        return [
            await interleave(
                {
                    name: partial(
                        rate, ref[caller], askers, count // 10 if name == TRACES else count
                    )
                    for name, ref in refs.items()
                },
                rounds,
            )
            for askers, caller in COLUMNS.values()
        ]


def run(quick: bool) -> Iterator[Finding]:
    with_otel = bool(find_spec("opentelemetry") and find_spec("opentelemetry.sdk"))
    if not with_otel:
        yield Skipped("the cost of OpenTelemetry", "opentelemetry-sdk is not installed")
    columns = unknot.run(measure, with_otel, *((1000, 1) if quick else (4000, 35)))
    rows = {
        name: [Figure.ratio(rates[name], rates[PLAIN]) for rates in columns]
        for name in columns[0]
        if name != PLAIN
    }
    yield Table("observing", "Throughput as a share of that with nobody watching", [*COLUMNS], rows)
