"""A federation for tests that places actors in one domain, or each in a domain of its own."""

import asyncio

from unknot import Federation


async def passes(count=30):
    """Let the loop run everything that is ready, without letting time pass."""
    for _ in range(count):
        await asyncio.sleep(0)


async def until(condition, limit=10_000):
    for _ in range(limit):
        if condition():
            return
        await asyncio.sleep(0)
    raise AssertionError("the condition never came true")


class World:
    """On leaving, it checks that no wait, recovery or task is left behind."""

    def __init__(self, *, across, **settings):
        self.across = across
        self.federation = Federation(**settings)
        self.events = []
        self._domains = {}

    async def __aenter__(self):
        self._tasks_before = asyncio.all_tasks()
        await self.federation.__aenter__()
        self.federation.subscribe(self.events.append)
        self.client = await self.domain_of("client")
        return self

    async def __aexit__(self, kind, error, traceback):
        await passes()
        at_rest = self.federation.snapshot()
        await self.federation.__aexit__(kind, error, traceback)
        if error is None:
            assert (at_rest.waits, at_rest.recoveries, at_rest.counters.pins) == ([], [], 0)
            assert asyncio.all_tasks() - {asyncio.current_task()} <= self._tasks_before

    async def domain_of(self, actor):
        name = self.address(actor).partition("/")[0]
        if name not in self._domains:
            self._domains[name] = await self.federation.domain(name)
        return self._domains[name]

    def address(self, actor):
        return f"{actor}-domain/{actor}" if self.across else f"home/{actor}"

    async def spawn(self, factory, name, **settings):
        """Outside a turn, the ref calls as the actor's own domain; `self.ref` as the client's."""
        return await (await self.domain_of(name)).spawn(factory, name, **settings)

    def ref(self, cls, name):
        return self.client.ref(cls, self.address(name))

    def seen(self, kind):
        return [event for event in self.events if event.kind == kind]
