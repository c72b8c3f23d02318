"""A real domain that also says what its runtime never would."""

import asyncio

from msgspec import msgpack
from msgspec.structs import replace

from unknot.core.recovery import Abort, Claim, Phases, Probe, Step, Verdict
from unknot.transport.workload import ChainInfo, Request


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


def request(call_id, address, method, *args, **changes):
    arguments = [msgpack.encode(each) for each in args]
    of_chain = changes.pop("chain", {})
    chain = replace(ChainInfo(1, "x", 0, 0, 0, None, 128), **of_chain)
    return replace(
        Request(call_id, "ask", address, method, arguments, {}, True, chain, 1, ()), **changes
    )


class Rogue:
    """It takes over the domain's control lane, and keeps what answers its made-up requests."""

    def __init__(self, domain):
        self.name, self.port, self.heard = domain.name, domain.__unknot__.peers.port, []
        listener, on_workload = domain.__unknot__.listener, domain.__unknot__.listener.on_workload
        listener.on_recovery = lambda sender, message: self.heard.append(message)
        listener.on_workload = lambda *letter: (self.heard.append(letter[1]), on_workload(*letter))

    async def ask(self, peer, message):
        """Send it on its own lane, and return the answer."""
        self.heard.clear()
        send = self.port.send_work if isinstance(message, Request) else self.port.send_control
        send(peer, message)
        await until(lambda: any(each.id == message.id for each in self.heard))
        return next(each for each in self.heard if each.id == message.id)

    async def catch_up(self, peer):
        """Each lane is in order, so `peer` has then seen all that was sent before."""
        await self.ask(peer, request(f"{self.name}:last", f"{peer}/nobody", "run"))
        await self.ask(peer, Probe(0, 0, (), 0.0))

    async def claim(self, peer, key, claim_id=1):
        nodes = (await self.ask(peer, Probe(0, 0, (key,), 0.0))).nodes[:1]
        return await self.ask(peer, Claim(claim_id, (1, self.name), nodes, 1000.0))

    async def abort(self, peer, key, pin, claim_id=1, ticket_of=None):
        ticket = (1, ticket_of or self.name)
        abort = Abort(claim_id, pin, ticket, verdict(peer, key), Phases(0, 0, 0))
        return (await self.ask(peer, abort)).withdrawn


def verdict(domain, key):
    return Verdict((domain, key), Step(f"{domain}/a", "run"), (), True)
