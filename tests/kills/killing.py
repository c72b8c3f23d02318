"""What the trials share: two processes that get SIGKILL at random moments, and their clients."""

import asyncio
import itertools
import logging
import multiprocessing
import os
import random
from collections import Counter
from importlib import import_module
from pathlib import Path

import unknot
from unknot import Federation
from unknot.transport.nats import NatsTransport

DOMAINS = ("east", "west")
DEAD_AFTER = 1.0
CLIENTS = 6
SETTLING_SECONDS = 120
"""After the last kill, how long the work that is open has to end."""

# A successor is forked with its imports done, or the domains would seldom be up at the same time.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [__name__, "unknot.storage.postgres", "unknot.storage.sqlite", "uvloop"]
)


class Killing:
    """A trial has `_client` and `_check`. Each domain hosts the `KINDS` of its module `program`."""

    program: str
    longest_life = 1.5

    def __init__(self, url, folder, seed, store=None):
        """Without the URL of a `store`, each domain has a SQLite file in the folder."""
        self.url, self.folder, self.store, self.rng = url, folder, store, random.Random(seed)
        self.counts = Counter()
        self.processes = {}
        self.finished = False

    async def run(self, kills):
        """Returns counts of what happened, or raises `AssertionError` or `TimeoutError`."""
        transport = NatsTransport(self.url, dead_after=DEAD_AFTER)
        async with Federation(transport=transport) as federation:
            self.domain = await federation.domain("customers")
            try:
                await asyncio.gather(*map(self._start, DOMAINS))
                async with asyncio.timeout(None) as limit, asyncio.TaskGroup() as clients:
                    numbers = itertools.count()
                    tasks = [clients.create_task(self._client(numbers)) for _ in range(CLIENTS)]
                    await asyncio.gather(*(self._keep_killing(each, kills) for each in DOMAINS))
                    self.finished = True
                    limit.reschedule(asyncio.get_running_loop().time() + SETTLING_SECONDS)
                    while (await asyncio.wait(tasks, timeout=0.5))[1]:
                        await self._replace_those_that_paused()
                await self._check()
            finally:
                await asyncio.gather(*map(_kill, self.processes.values()))
        return dict(self.counts)

    async def _keep_killing(self, name, kills):
        while self.counts["kills"] < kills:
            self.counts["kills"] += 1
            await asyncio.sleep(self.rng.uniform(0, self.longest_life))
            assert self.processes[name].is_alive(), f"{name} ended by itself"
            await self._replace(name)

    async def _replace_those_that_paused(self):
        """Five kills in a row with no step ended pause a run, until the next process tries it."""
        for name in DOMAINS:
            if (self.folder / f"{name}.paused").exists():
                await self._replace(name)

    async def _replace(self, name):
        await _kill(self.processes[name])
        if (mark := self.folder / f"{name}.paused").exists():
            self.counts["processes that paused a run"] += 1
            mark.unlink()
        await self._start(name)

    async def _start(self, name):
        store = self.store or self.folder / f"{name}.db"
        reader, writer = _FORKS.Pipe(duplex=False)
        with reader:
            with writer:
                arguments = (self.program, self.folder, self.url, name, store, writer)
                self.processes[name] = _FORKS.Process(target=_main, args=arguments)
                self.processes[name].start()
            assert await asyncio.to_thread(reader.recv) == "ready"


async def _kill(process):
    process.kill()
    await asyncio.to_thread(process.join)


def _main(program, folder, *arguments):
    logging.disable(logging.WARNING)
    module = import_module(program)
    os.chdir(folder)
    unknot.run(_serve, module.KINDS, *arguments)


async def _serve(kinds, url, name, store, parent):
    transport = NatsTransport(url, dead_after=DEAD_AFTER)

    async def setup(domain):
        for kind, actor in kinds.items():
            await domain.host(actor, kind, idle=0.5)

    def on_event(event):
        if event.kind == "run.paused":
            Path(f"{name}.paused").touch()

    async with Federation(transport=transport, store=store) as federation:
        federation.subscribe(on_event)
        await federation.domain(name, setup=setup)
        parent.send("ready")
        await asyncio.to_thread(multiprocessing.parent_process().join)  # so that it ends with it
