"""A process that runs nodes for the `nodes` suite: `python -m benchmarks.node NATS STORE`.

It obeys lines of `spread DOMAIN LABEL`, `ordinary DOMAIN LABEL` and `stop LABEL`, and answers each
when it is done. Every node is a federation with connections of its own.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from time import process_time, sleep, thread_time

import uvloop

from benchmarks.durable_peers.unknot import Total
from benchmarks.harness import check
from unknot import Actor, Domain, DurableActor, Federation
from unknot.transport.nats import NatsTransport


def burn(seconds: float) -> None:
    end = thread_time() + seconds
    while thread_time() < end:
        sum(range(200))


class Plain(Actor):
    def __init__(self, node: str) -> None:
        self.node, self.total = node, 0

    async def add(self, seconds: float) -> tuple[int, str]:
        """Use that much CPU. Returns the number of calls so far, and the node."""
        if seconds:
            burn(seconds)
        self.total += 1
        return self.total, self.node

    async def count(self) -> int:
        self.total += 1
        return self.total

    async def ask_often(self, address: str, count: int) -> float:
        """Returns the µs of CPU for one call."""
        other = self.ref(Plain, address)
        first, began = await other.count(), process_time()
        check("the last total", [await other.count() for _ in range(count)][-1], first + count)
        return 1e6 * (process_time() - began) / count


class Blocking(Plain):
    """It holds its node's loop and leaves the core free, as if each node had a core of its own."""

    async def add(self, seconds: float) -> tuple[int, str]:
        sleep(seconds)  # noqa: ASYNC251
        return await super().add(0)


class Stored(DurableActor[Total]):
    def __init__(self, node: str) -> None:
        self.node = node

    async def add(self, seconds: float) -> tuple[int, str]:
        if seconds:
            burn(seconds)
        self.state.value += 1
        return self.state.value, self.node

    async def add_tomorrow(self) -> None:
        self.state.value += 1
        self.schedule(self.add, after=86_400)(0)


class Host:
    """The suite's end of such a process."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process, self.pid = process, process.pid

    async def do(self, line: str) -> None:
        self._process.stdin.write(f"{line}\n".encode())
        check(f"the answer to `{line}`", await self._process.stdout.readline(), b"done\n")


@asynccontextmanager
async def host(nats: str, store: str) -> AsyncIterator[Host]:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "benchmarks.node", nats, store),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        cwd=Path(__file__).parents[1],
    )
    try:
        yield Host(process)
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def obey(nats: str, store: str) -> None:
    async def setup(label: str, domain: Domain) -> None:
        for kind in Plain, Blocking, Stored:
            await domain.host(partial(kind, label), kind.__name__.lower())

    async def serve(name: str, label: str, spread: bool, stop: asyncio.Event) -> None:
        async with Federation(transport=NatsTransport(nats), store=store) as federation:
            await federation.domain(name, spread=spread, setup=partial(setup, label))
            print("done", flush=True)
            await stop.wait()
        print("done", flush=True)

    stops: dict[str, asyncio.Event] = {}
    lines = asyncio.StreamReader()
    protocol = partial(asyncio.StreamReaderProtocol, lines)
    await asyncio.get_running_loop().connect_read_pipe(protocol, sys.stdin)
    async with asyncio.TaskGroup() as tasks:
        async for line in lines:
            match line.decode().split():
                case ["stop", label]:
                    stops.pop(label).set()
                case [how, name, label]:
                    stops[label] = asyncio.Event()
                    tasks.create_task(serve(name, label, how == "spread", stops[label]))
        for stop in stops.values():
            stop.set()


if __name__ == "__main__":
    uvloop.run(obey(*sys.argv[1:]))
