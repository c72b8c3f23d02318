"""An actor whose turns are scripts that a test writes."""

import asyncio
from collections.abc import AsyncIterator

from unknot import Actor


class Puppet(Actor):
    def __init__(self, stage):
        self.stage = stage

    async def run(self, script: str):
        """`hold` waits for the gate. A name with no script is logged and returned."""
        self.stage.log.append(script)
        if script == "hold":
            await self.hold()
        return await self.stage.scripts[script](self) if script in self.stage.scripts else script

    async def hold(self):
        try:
            await self.stage.gate.wait()
        except asyncio.CancelledError:
            self.stage.log.append("cancelled")
            raise

    async def count(self, limit: int, then: str = "end") -> AsyncIterator[int]:
        try:
            for index in range(limit):
                self.stage.log.append(index)
                yield index
            await self.run(then)
        finally:
            self.stage.log.append("closed")


class Stage:
    def __init__(self, world):
        self.world, self.scripts, self.log, self.gate = world, {}, [], asyncio.Event()

        @self.script
        async def fail(actor):
            raise ValueError("boom")

    def script(self, function):
        self.scripts[function.__name__] = function

    async def spawn(self, name, cls=Puppet, **settings):
        await self.world.spawn(lambda: cls(self), name, **settings)
        return self.world.ref(cls, name)
