"""What it costs to send a value between domains, beside pydantic's own round trip through JSON."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from time import process_time

from pydantic import TypeAdapter

import unknot
from benchmarks.harness import Figure, Finding, Table, check, interleave
from benchmarks.sample_values import VALUES

ROUNDS, SECONDS_A_SAMPLE = 11, 0.02

Echo = Callable[[object], Awaitable[object]]


def mirror_of(annotation: object) -> type:
    async def echo(self, value):
        return value

    echo.__annotations__ = {"value": annotation, "return": annotation}
    return type("Mirror", (unknot.Actor,), {"echo": echo})


async def through_pydantic(adapter: TypeAdapter, value: object) -> object:
    """There and back, as an argument and its reply go."""
    arrived = adapter.validate_json(adapter.dump_json(value))
    return adapter.validate_json(adapter.dump_json(arrived))


async def microseconds(echo: Echo, name: str, seconds: float) -> float:
    """Of CPU, for one call."""
    value, calls, began = VALUES[name][1], 0, process_time()
    while not calls or process_time() - began < seconds:
        for _ in range(4):
            reply = await echo(value)
        calls += 4
    spent = process_time() - began
    check(f"{name} comes back equal", reply == value, True)
    return 1e6 * spent / calls


async def measure(rounds: int, seconds: float) -> dict[str, list[Figure]]:
    rows = {}
    async with unknot.Federation() as federation:
        home, away = await federation.domain("home"), await federation.domain("away")
        for number, (name, (annotation, _)) in enumerate(VALUES.items()):
            spawned = await home.spawn(cls := mirror_of(annotation), f"mirror-{number}")
            echoes = {
                "unknot": away.ref(cls, spawned.address).echo,
                "pydantic": partial(through_pydantic, TypeAdapter(annotation)),
            }
            samplers = {who: partial(microseconds, it, name, seconds) for who, it in echoes.items()}
            ours, theirs = (await interleave(samplers, rounds)).values()
            rows[name] = [Figure.of(ours), Figure.of(theirs), Figure.ratio(ours, theirs)]
    return rows


def run(quick: bool) -> Iterator[Finding]:
    rows = asyncio.run(measure(1, 0) if quick else measure(ROUNDS, SECONDS_A_SAMPLE))
    columns = ["µs of CPU", "µs for pydantic's JSON alone", "ratio"]
    yield Table("values", "A call between domains that returns its argument", columns, rows)
