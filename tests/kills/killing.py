"""What the trials share: two processes that get SIGKILL at random moments, and their clients."""

import asyncio
import itertools
import random
import sys
from asyncio.subprocess import PIPE
from collections import Counter
from pathlib import Path

from unknot import Federation
from unknot.transport.nats import NatsTransport

DOMAINS = ("east", "west")
DEAD_AFTER = 1.0
CLIENTS = 6
SETTLING_SECONDS = 120
"""After the last kill, how long the work that is open has to end."""


class Killing:
    """A trial names the `program` that serves a domain, and has `_client` and `_check`."""

    program: str
    longest_life = 1.5

    def __init__(self, url, folder, seed, store=None):
        """Without the URL of a `store`, each domain has a SQLite file in the folder."""
        self.url, self.folder, self.store, self.rng = url, folder, store, random.Random(seed)
        self.counts = Counter()
        self.processes, self._spares = {}, {}
        self.finished = False
        self._replacing = {name: asyncio.Lock() for name in DOMAINS}

    async def run(self, kills):
        """Returns counts of what happened, or raises `AssertionError` or `TimeoutError`."""
        transport = NatsTransport(self.url, dead_after=DEAD_AFTER)
        async with Federation(transport=transport) as federation:
            self.domain = await federation.domain("customers")
            try:
                await asyncio.gather(*map(self._start, DOMAINS))
                async with asyncio.timeout(None) as limit, asyncio.TaskGroup() as clients:
                    numbers = itertools.count()
                    for _ in range(CLIENTS):
                        clients.create_task(self._client(numbers))
                    await asyncio.gather(*(self._keep_killing(each, kills) for each in DOMAINS))
                    self.finished = True
                    limit.reschedule(asyncio.get_running_loop().time() + SETTLING_SECONDS)
                await self._check()
            finally:
                await asyncio.gather(
                    *map(_kill, [*self.processes.values(), *self._spares.values()])
                )
        return dict(self.counts)

    async def _keep_killing(self, name, kills):
        while self.counts["kills"] < kills:
            self.counts["kills"] += 1
            await asyncio.sleep(self.rng.uniform(0, self.longest_life))
            assert self.processes[name].returncode is None, f"{name} ended by itself"
            await self._replace(name, self.processes[name])

    async def _replace(self, name, process):
        async with self._replacing[name]:
            if self.processes[name] is process:
                await _kill(process)
                await self._start(name)

    async def _start(self, name):
        """A process does its imports while the one before it serves, so a domain is mostly up."""
        process = self.processes[name] = self._spares.pop(name, None) or await self._spawn(name)
        process.stdin.write(b"serve\n")
        self._spares[name] = await self._spawn(name)
        assert await process.stdout.readline() == b"ready\n", f"{name} did not start"

    async def _spawn(self, name):
        store = self.store or self.folder / f"{name}.db"
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", self.program, self.url, name, store, self.folder),
            stdin=PIPE,
            stdout=PIPE,
            cwd=Path(__file__).parents[2],
        )


async def _kill(process):
    if process.returncode is None:
        process.kill()
    await process.communicate()


async def serve(kinds, url, name, store):
    """In a process that a trial has started, host these kinds until it is killed."""
    if not sys.stdin.readline():
        return
    transport = NatsTransport(url, dead_after=DEAD_AFTER)

    async def setup(domain):
        for kind, actor in kinds.items():
            await domain.host(actor, kind, idle=0.5)

    async with Federation(transport=transport, store=store) as federation:
        await federation.domain(name, setup=setup)
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)  # so that it ends with its parent
