"""casty. The total is a local, which saves a write to `ctx.state` each turn."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass

from casty import ActorSystem, Askable, Client, Cluster, Context, actor

from benchmarks.peers import Contender, Route, follow


@dataclass(frozen=True)
class Add(Askable[int]):
    amount: int


@dataclass(frozen=True)
class AddSlowly(Askable[int]):
    amount: int


@dataclass(frozen=True)
class AddOneWay:
    amount: int


@dataclass(frozen=True)
class AskOften(Askable[tuple[int, ...]]):
    name: str
    count: int


@dataclass(frozen=True)
class Relay(Askable[str]):
    names: tuple[str, ...]
    beside: str
    in_task: bool


@actor(initial=0)
async def counter(ctx: Context[int, Add | AddSlowly | AddOneWay | AskOften | Relay]) -> None:
    total = 0
    async for message in ctx.inbox:
        if isinstance(message, Add):
            total += message.amount
            message.reply_to.tell(total)
        elif isinstance(message, AddOneWay):
            total += message.amount
        elif isinstance(message, AddSlowly):
            await asyncio.sleep(0)
            total += message.amount
            message.reply_to.tell(total)
        elif isinstance(message, AskOften):
            other = ctx.system.ref(counter, message.name)
            message.reply_to.tell(tuple([await other.ask(Add(1)) for _ in range(message.count)]))
        else:
            route = Route(message.names, message.beside, message.in_task)
            reply = await follow(
                route, lambda name, rest: relay(ctx.system.ref(counter, name), rest)
            )
            message.reply_to.tell(reply)


@asynccontextmanager
async def system():
    async with ActorSystem() as node:

        async def spawn(name):
            return node.ref(counter, name)

        yield spawn


@asynccontextmanager
async def loopback_node():
    """A cluster of one, which listens only where it is bound and has no seed to dial."""
    async with ActorSystem(cluster=Cluster(bind="127.0.0.1:0")) as node:
        await node.ref(counter, "remote").ask(Add(0))
        yield node.node.address


@asynccontextmanager
async def remote_add(address):
    """A client runs no actor, so each call crosses to the node's process."""
    async with Client(seeds=(address,)) as client:
        ref = client.ref(counter, "remote")
        yield lambda amount: ref.ask(Add(amount))


async def tell(ref, count):
    for _ in range(count):
        ref.tell(AddOneWay(1))


def relay(ref, route):
    return ref.ask(Relay(route.names, route.beside, route.in_task))


CONTENDERS = [
    Contender(
        "casty",
        system,
        add=lambda ref, amount: ref.ask(Add(amount)),
        add_slowly=lambda ref, amount: ref.ask(AddSlowly(amount)),
        tell=tell,
        relay=relay,
        ask_often=lambda ref, name, count: ref.ask(AskOften(name, count)),
    )
]
