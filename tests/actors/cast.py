"""What the tests of knots share: agents that run scripts."""

import asyncio

from unknot import Actor


class Agent(Actor):
    """`run(name)` runs a script of the test's as a turn. Scripts are closures, so stay at home."""

    def __init__(self, scripts, ran):
        self.scripts, self.ran = scripts, ran

    async def run(self, name: str):
        self.ran.append((self.address.partition("/")[2], name))
        return await self.scripts[name](self) if name in self.scripts else name

    async def items(self, name: str, count: int):
        for index in range(count):
            await self.run(name)
            yield index


class Cast:
    def __init__(self, world):
        self.world, self.scripts, self.ran = world, {}, []

    async def spawn(self, *names, **settings):
        for name in names:
            await self.world.spawn(lambda: Agent(self.scripts, self.ran), name, **settings)
        return [self.world.ref(Agent, name) for name in names]

    def script(self, function):
        self.scripts[function.__name__] = function
        return function

    def crossing(self, a, b, call=lambda ref: ref.run("ping")):
        """Two turns that both hold their slots, and then call each other."""
        both_in = asyncio.Barrier(2)

        async def cross(other):
            await both_in.wait()
            return await call(other)

        self.scripts.update(to_b=lambda me: cross(b), to_a=lambda me: cross(a))


def outcomes(*calls):
    return asyncio.gather(*calls, return_exceptions=True)


def failures(results):
    return [result for result in results if isinstance(result, BaseException)]
