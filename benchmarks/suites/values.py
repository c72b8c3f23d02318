"""What it costs to send a value between domains, on this code and on the last release."""

import asyncio
import os
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from benchmarks import border_calls
from benchmarks.harness import Figure, Finding, Goal, Skipped, Table, check, interleave

RELEASED = Path(sys.prefix, "releases", "7639512", "lib")
"""`make bench` puts it there."""
ROUNDS, CALLS = 41, 300


@asynccontextmanager
async def caller(*, released: bool) -> AsyncIterator[Process]:
    """Two releases cannot share a process, so each has its own, and they take turns."""
    environment = os.environ | ({"PYTHONPATH": str(RELEASED)} if released else {})
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", border_calls.__file__, stdin=PIPE, stdout=PIPE, env=environment
    )
    try:
        imported = Path((await process.stdout.readline()).decode())
        check("whether it imports the last release", imported.is_relative_to(RELEASED), released)
        yield process
    finally:
        process.stdin.close()
        await process.wait()


async def microseconds(process: Process, name: str, calls: int) -> float:
    process.stdin.write(f"{name} {calls}\n".encode())
    answer = (await process.stdout.readline()).decode().strip()
    check(f"{name} comes back equal", answer not in ("changed", ""), True)
    return float(answer)


async def measure(rounds: int, calls: int) -> dict[str, list[Figure]]:
    rows = {}
    async with caller(released=False) as new, caller(released=True) as old:
        for name in border_calls.VALUES:
            samplers = {
                "new": partial(microseconds, new, name, calls),
                "old": partial(microseconds, old, name, calls),
            }
            ours, theirs = (await interleave(samplers, rounds)).values()
            rows[name] = [Figure.of(ours), Figure.of(theirs), Figure.ratio(ours, theirs)]
    return rows


def run(quick: bool) -> Iterator[Finding]:
    if not RELEASED.exists():
        yield Skipped("values at a border", "this clone lacks the commit of the last release")
        return
    rows = asyncio.run(measure(1, 2) if quick else measure(ROUNDS, CALLS))
    columns = ["µs", "µs in the last release", "ratio"]
    yield Table("values", "A call between domains that returns its argument", columns, rows)
    worst = max(rows[name][-1].median for name in border_calls.PLAIN_VALUES)
    yield Goal("a call with plain data, × its cost in the last release: worst", worst, at_most=1)
