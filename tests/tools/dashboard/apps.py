"""Real federations that get into the states that the page must show."""

import asyncio
from contextlib import closing, suppress

import msgspec

from unknot import SLA, Actor, Admission, DeadlockError, Federation, Recovery, delegate, tell
from unknot.journal.observer import Observer
from unknot.testing.loop import VirtualLoop

HOSTILE = "<img\\src=x\\onerror=alert(1)><b>&amp;\"'${x}$$<!--<script>"
"""An actor's name can hold no space or slash."""
HOSTILE_ERROR = "</script><script>alert(1)</script><a href='//localhost:1'>x</a> \u2028 -->"
DETECT = Recovery("detect")


class Agent(Actor):
    async def ask(self, peer: str, thinking: float = 0.01) -> None:
        await asyncio.sleep(thinking)
        with suppress(DeadlockError):
            await self.ref(Agent, peer).answer()

    async def ask_when(self, gate: object, peer: str) -> None:
        """`gate` is a `threading.Event`."""
        await asyncio.to_thread(gate.wait)
        await self.ask(peer, 0)

    async def poll(self, peer: str) -> None:
        """Its wait is only presumed."""
        task = asyncio.ensure_future(self.ref(Agent, peer).answer())
        while not task.done():  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        task.exception()

    async def answer(self) -> None:
        pass

    async def work(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def fail(self) -> None:
        raise ValueError(HOSTILE_ERROR)


class Cast:
    """Spawns actors, and their domains, by address."""

    def __init__(self, federation):
        self.federation, self.domains, self.refs = federation, {}, {}

    async def spawn(self, *addresses, **settings):
        for address in addresses:
            domain, name = address.split("/")
            if domain not in self.domains:
                self.domains[domain] = await self.federation.domain(domain)
            self.refs[address] = await self.domains[domain].spawn(Agent, name, **settings)

    async def ring(self, *addresses):
        await self.spawn(*(address for address in addresses if address not in self.refs))
        for address, peer in zip(addresses, addresses[1:] + addresses[:1], strict=True):
            await tell(self.refs[address].ask, peer)

    async def queue_behind(self, peer, *addresses):
        await self.spawn(*addresses)
        for address in addresses:
            await tell(self.refs[address].ask, peer, 0.02)

    async def overload(self, address):
        await self.spawn(address, concurrency=2, admission=Admission())
        run = delegate(self.refs[address].work, SLA(deadline=0.05))
        await asyncio.gather(*(run(0.2) for _ in range(10)), return_exceptions=True)


async def tangle(cast):
    """A knot, a crowd behind it, a presumed wait, a plain wait and idle actors."""
    await cast.spawn(
        "shop/clerk", "shop/poller", "bank/slow", *(f"shop/idle{n}" for n in range(50))
    )
    await cast.ring("shop/cart", "bank/ledger", "depot/stock")
    await cast.queue_behind("shop/cart", *(f"web/user{number}" for number in range(40)))
    await tell(cast.refs["bank/slow"].work, 3)
    await tell(cast.refs["shop/clerk"].ask, "bank/slow")
    await tell(cast.refs["shop/poller"].poll, "bank/slow")


def record(path, scene, *, recovery=DETECT, seconds=2.0, interval=0.5, store=None):
    """Writes the journal of `await scene(cast)` in virtual time."""
    records = []

    async def main():
        async with Federation(recovery=recovery, shutdown=0, store=store) as federation:
            with closing(Observer(federation, records.append, interval)):
                await scene(Cast(federation))
                await asyncio.sleep(seconds)

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(main())
    return write(path, records)


def write(path, records):
    path.write_bytes(msgspec.json.Encoder().encode_lines(records))
    return path
